"""huggingface_hub reads its endpoint at import, so every client here is a new process."""

import json
import os
import subprocess
import threading

import pytest
import torch
from hub_server import TOKEN, Hub
from support import COMMAND, image_folder, python, run, save_run, small
from torch.testing import assert_close

NAME = "vit_rope_mixed_tiny"
LOAD = """
import json, sys, timm, timm_rope_vit, torch
model = timm.create_model(sys.argv[1], pretrained=True).eval()
print(json.dumps([model(torch.ones(1, 3, 16, 20)).tolist(), model.pretrained_cfg.get("label_names")]))
"""


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def env(hub, tmp_path):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
    return clean | settings | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@pytest.fixture
def model(tmp_path):
    model = small(NAME, num_classes=2)
    save_run(tmp_path / "run/model_best.pth.tar", model, NAME, image_folder(tmp_path / "data", ["café", "thé"]))
    return model


@pytest.fixture
def folder(model, tmp_path, cli):
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    return tmp_path / "out"


def test_a_pushed_run_is_private_and_loads_elsewhere(hub, env, model, tmp_path):
    run(COMMAND, "export", tmp_path / "run", tmp_path / "out", "--push", "me/drinks", env=env)
    assert hub.private == {"me/drinks": True}
    assert {name for _, name in hub.files} == {"config.json", "model.safetensors", "README.md"}
    assert b"hf-hub:me/drinks" in hub.files["me/drinks", "README.md"]
    logits, labels = json.loads(python(LOAD, "hf-hub:me/drinks", env=env))
    assert_close(torch.tensor(logits), model(torch.ones(1, 3, 16, 20)))
    assert labels == ["café", "thé"]


def test_a_folder_pushed_later_gets_a_card_that_names_its_repository(hub, env, folder):
    run(COMMAND, "push", folder, "me/drinks", "--public", env=env)
    assert hub.private == {"me/drinks": False}
    card = hub.files["me/drinks", "README.md"].decode()
    assert "hf-hub:me/drinks" in card
    assert "local-dir:" not in card


def test_timms_own_push_works(hub, env, model, folder):
    push = "timm.models.push_to_hf_hub(timm.create_model(sys.argv[1], pretrained=True), 'me/own')"
    python(f"import sys, timm, timm_rope_vit; {push}", f"local-dir:{folder}", env=env)
    logits, _ = json.loads(python(LOAD, "hf-hub:me/own", env=env))
    assert_close(torch.tensor(logits), model(torch.ones(1, 3, 16, 20)))


@pytest.mark.parametrize("fault", ["no Hugging Face token", "may not write", "failed", "is public", "already holds"])
def test_a_failed_push_is_one_line_and_loses_nothing(hub, env, folder, fault):
    env["HF_TOKEN"] = {"no Hugging Face token": "", "may not write": "hf_read_only"}.get(fault, TOKEN)
    hub.drops_commits = fault == "failed"
    if fault in ("is public", "already holds"):
        hub.private["me/drinks"] = fault == "already holds"
        hub.files["me/drinks", "README.md"] = b"mine"
    before = {file: file.read_bytes() for file in folder.iterdir()}, dict(hub.files)
    result = subprocess.run([COMMAND, "push", folder, "me/drinks"], env=env, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert fault in line
    assert ({file: file.read_bytes() for file in folder.iterdir()}, hub.files) == before
