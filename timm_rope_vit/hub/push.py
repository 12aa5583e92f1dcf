"""Upload a Hub folder."""

import os
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from ..models.timm_api import create_model
from ..system.staging import recover
from .card import addressed_to
from .folder import FILES, ONNX_FILES, open_session, probe
from .repository import Repository, explained_loading


def push(folder: str | os.PathLike[str], repo: str, *, public: bool = False, overwrite: bool = False) -> str:
    """Upload a model's weights, config and card to the Hugging Face Hub in one commit, and return its address.

    Args:
        folder: A folder from `fit`, `export` or `convert`.
        repo: The repository, as "USER/REPO". Log in first with `hf auth login`.
        public: Let anyone download it.
        overwrite: Replace a model that is already there.
    """
    folder, repo_id = Path(folder), repo
    validate_repo_id(repo_id)
    _check_folder(folder)
    if get_token() is None:
        raise PermissionError("There is no Hugging Face token; run `hf auth login` or set HF_TOKEN.")
    api = HfApi(library_name="timm-rope-vit")
    try:
        repo_id, earlier = _claim(api, repo_id, public, overwrite)
        contents: dict[str, Path | bytes] = {name: folder / name for name in FILES if (folder / name).is_file()}
        card = (folder / "README.md").read_text("utf-8", "surrogateescape")
        contents["README.md"] = addressed_to(card, folder.resolve().name, repo_id).encode(errors="surrogateescape")
        additions = [CommitOperationAdd(*file) for file in contents.items()]
        of_another_format = [CommitOperationDelete(name) for name in earlier if name not in contents]
        api.create_commit(repo_id, [*additions, *of_another_format], commit_message="Add model")
    except FileExistsError:
        raise
    except Exception as error:  # huggingface_hub passes on its HTTP client's errors, or wraps them
        if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise PermissionError(f"Your token may not write to {repo_id}; use one that may.") from error
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__  # later lines hold the Hub's reasons
        raise ConnectionError(f"The upload to {repo_id} failed ({reason}).") from error
    return f"{api.endpoint}/{repo_id}"


def _check_folder(folder: Path) -> None:
    """Load and run what would be uploaded, so that a damaged copy never replaces a good one."""
    recover(folder)
    graph = folder / ONNX_FILES[0]
    if not graph.is_file() and (folder / "config.json").is_file():
        config = Repository(str(folder), is_local=True).config()  # names a damaged one, or another library's
        if "architecture" not in config:
            raise ValueError(f"{folder} is a model of transformers. Upload it with `hf upload`, or `convert` it first.")
    needed = ("config.json", graph.name if graph.is_file() else "model.safetensors", "README.md")
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}. Push a folder from `export` or `convert`.")
    if graph.is_file():
        open_session(graph)
        return
    with explained_loading(str(folder)):
        model = create_model(f"local-dir:{folder}", pretrained=True).eval()
    probe(model, model.pretrained_cfg["input_size"])


def _claim(api: HfApi, repo_id: str, public: bool, overwrite: bool) -> tuple[str, list[str]]:
    """Create the repository unless it exists, and check it. Returns its full id, and the model files that it has."""
    repo_id = api.create_repo(repo_id, private=not public, exist_ok=True).repo_id  # serves a token that cannot create
    info = api.model_info(repo_id)
    if not info.private and not public:
        raise FileExistsError(f"{repo_id} exists and is public. Pass public=True to publish there, or use a new name.")
    if info.private and public:
        raise FileExistsError(f"{repo_id} exists and is private. Leave out `public`, or change that on the Hub.")
    earlier = [file.rfilename for file in info.siblings or () if file.rfilename in FILES]
    if earlier and not overwrite:
        raise FileExistsError(f"{repo_id} already holds a model or a card. Pass overwrite=True, or use a new name.")
    return repo_id, earlier


def _status(error: BaseException | None) -> int | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return None if error is None else error.response.status_code
