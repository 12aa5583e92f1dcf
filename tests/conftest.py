import os
import threading
import warnings
from pathlib import Path

import pytest
import torch
from hub_server import TOKEN, Hub

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

import timm_rope_vit


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_on_the_default_backend(monkeypatch):
    """The commands run in float32 whatever the CPU, so that they can be held to exact values."""
    monkeypatch.setattr("timm_rope_vit.system.devices.cpu_has_bf16", lambda: False)
    torch.manual_seed(0)
    yield
    timm_rope_vit.set_attention_backend("auto")


@pytest.fixture(scope="session")
def timm_checkout():
    if "TIMM_CHECKOUT" not in os.environ:
        pytest.skip("timm's scripts are not installed with it; set TIMM_CHECKOUT to a folder that has them")
    return Path(os.environ["TIMM_CHECKOUT"])


@pytest.fixture
def cli(capsys):
    """Run the command in this process; gives its exit code, stdout and stderr."""
    from timm_rope_vit.cli import main

    def run(*arguments):
        capsys.readouterr()
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)  # the command prints them, as it does for a user
            return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def few_patches(monkeypatch):
    """For the tests' backbones, whose 16 patches cover their photos as 256 do a real one's."""
    monkeypatch.setattr("timm_rope_vit.tasks.classification.fitting._FEW_PATCHES", 16)
    monkeypatch.setattr("timm_rope_vit.tasks.classification.fitting._MANY_PATCHES", 64)


@pytest.fixture
def publish(monkeypatch):
    """Make timm's next downloads of weights deliver the given state dict."""
    return lambda state: monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: state)


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def env(hub, tmp_path):
    """The environment of a process that knows only the local Hub."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
    return clean | settings | {"HF_HUB_DISABLE_XET": "1"}
