"""Just enough of the Hugging Face Hub, on loopback, to push a model to and load it from."""

import base64
import hashlib
import json
import re
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_may_write"
COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs = {}, {}, {}  # by repository, by (repository, name), by hash
        self.drops_commits = False
        self.may_create = True
        self.card_error = None
        self.statuses = {}  # by file name, to answer in place of the file


class Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Forbidden"}, 403)
        routes = {
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": self.validate,
            r"/api/models/(.+)/preupload/main": self.preupload,
            r"/(.+)\.git/info/lfs/objects/batch": self.batch,
            r"/blobs/(\w+)": self.store,
            r"/api/models/(.+)/commit/main": self.commit,
            r"/api/models/([^/]+/[^/]+)(?:/revision/main)?": self.describe,
            r"/(.+)/resolve/\w+/(.+)": self.resolve,
        }
        for pattern, action in routes.items():
            if match := re.fullmatch(pattern, self.path.partition("?")[0]):
                return action(*match.groups())
        return self.reply({"error": f"No route {self.path}"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def validate(self):
        error = self.server.card_error
        self.reply({"errors": [{"message": error}] if error else []}, 400 if error else 200)

    def create(self):
        if not self.server.may_create:
            return self.reply({"error": "Forbidden"}, 403)
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        exists = repo in self.server.private
        self.server.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
        return self.reply({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def describe(self, repo):
        if repo not in self.server.private:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        siblings = [{"rfilename": name} for owner, name in self.server.files if owner == repo]
        return self.reply({"id": repo, "sha": COMMIT, "private": self.server.private[repo], "siblings": siblings})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "regular" if path.endswith((".json", ".md")) else "lfs" for path in paths}
        self.reply({"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def store(self, digest):
        self.server.blobs[digest] = self.body
        self.reply({})

    def commit(self, repo):
        if self.server.drops_commits:
            return self.connection.shutdown(socket.SHUT_RDWR)
        for line in map(json.loads, self.body.splitlines()):
            file = line["value"]
            if line["key"] == "file":
                self.server.files[repo, file["path"]] = base64.b64decode(file["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[repo, file["path"]]
            elif line["key"] == "lfsFile":
                self.server.files[repo, file["path"]] = self.server.blobs[file["oid"]]
        return self.reply({"commitOid": COMMIT, "commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}"})

    def resolve(self, repo, name):
        if name in self.server.statuses:
            return self.reply({}, self.server.statuses[name])
        content = self.server.files.get((repo, name))
        if content is None:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(content, headers={"ETag": f'"{hashlib.sha256(content).hexdigest()}"'})

    def log_message(self, *arguments):
        pass
