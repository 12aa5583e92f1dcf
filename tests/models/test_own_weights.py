"""The weights that we distilled, beside their real sources."""

import hashlib
import json

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_image
from support import ROOT
from torch.testing import assert_close

from timm_rope_vit import convert, export
from timm_rope_vit.inference.transforms import eval_transform
from timm_rope_vit.models.own_weights import SOURCES, repository_of, update_file

DINO = "vit_relbias_dinov2_small"
RELEASED = json.loads((ROOT / "tests/frozen/own_weights.json").read_text())
PHOTOS = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
NAMES = [pytest.param(name, marks=pytest.mark.ci) for name in SOURCES]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def pretrained(name, **arguments):
    return timm.create_model(name, pretrained=True, **arguments).eval()


def pooled_waves(model):
    """Eight values for an image of several windows, which no decoder or random generator has a part in."""
    image = torch.arange(3 * 252 * 308.0).mul(0.01).sin().view(1, 3, 252, 308)
    return model.forward_head(model.forward_features(image), pre_logits=True)[0, :8]


def test_the_released_updates_are_unchanged_and_small():
    files = {name: update_file(name).read_bytes() for name in SOURCES}
    assert {name: hashlib.sha256(data).hexdigest() for name, data in files.items()} == RELEASED["sha256"]
    assert max(map(len, files.values())) < 3e6


def test_list_states_the_source_the_photos_and_the_licences(cli):
    words = " ".join(cli("list", "relbias_dinov2_small")[1].split())
    assert all(part in words for part in ("facebook/dinov2-small (Apache-2.0)", "ImageNet", "non-commercial"))
    assert timm.get_pretrained_cfg("vit_rope_axial_small").tag == "naver_in1k"


def test_a_new_tag_does_not_change_the_bare_name():
    bare = timm.create_model("vit_rope_axial_tiny", device="meta")
    assert (bare.blocks[0].attn.rope.coords, "blocks.0.ls1.gamma" in bare.state_dict()) == ("index", True)
    with pytest.raises(RuntimeError, match=r"These have some: vit_rope_axial_tiny\.anysize"):
        pretrained("vit_rope_axial_tiny")


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_is_asked_for_at_its_pinned_revision(name, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=rf"hf download {repository_of(name)} --revision [0-9a-f]{{40}} --cache-dir"):
        pretrained(name, cache_dir=tmp_path)


@pytest.mark.ci
@pytest.mark.parametrize("size", [(96, 96), (160, 400), (512, 512)])
def test_anysize_names_a_flower_at_any_size_also_as_a_copy_for_stock_timm(size, tmp_path):
    model = pretrained("vit_rope_axial_tiny.anysize")
    export(model, tmp_path, format="timm")
    image = eval_transform(model, size)(PHOTOS[1])[None]
    assert_close(pretrained(f"local-dir:{tmp_path}")(image), model(image), rtol=0, atol=1e-3)
    assert int(model(eval_transform(model)(PHOTOS[1])[None]).argmax()) in model(image).topk(3).indices


@pytest.mark.parametrize("name", NAMES)
def test_a_name_gives_an_ordinary_model_that_follows_its_source(name):
    model, source = pretrained(name), convert(repository_of(name))
    assert model.pos_embed is None
    assert_close(pooled_waves(model), torch.tensor(RELEASED["outputs"][name]), rtol=0, atol=2e-3)
    images = torch.stack([eval_transform(model)(photo) for photo in PHOTOS])
    assert torch.cosine_similarity(model(images), source(images)).min() > 0.9


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_is_not_updated_again(name, tmp_path):
    model = pretrained(name, num_classes=3)
    export(model, tmp_path / "folder")
    overlay = {"file": str(tmp_path / "folder/model.safetensors")}
    copies = pretrained(f"local-dir:{tmp_path}/folder"), pretrained(name, num_classes=3, pretrained_cfg_overlay=overlay)
    for copy in copies:
        assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)
    card = (tmp_path / "folder/README.md").read_text()
    assert f"base_model: {repository_of(name)}" in card and "BSDS500" in card


@pytest.mark.parametrize("name", NAMES)
def test_a_local_copy_of_the_source_serves_unless_it_differs(name, tmp_path, monkeypatch):
    expected, file = pretrained(name).state_dict(), hf_hub_download(repository_of(name), "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_close(pretrained(name).state_dict(), expected, rtol=0, atol=0)
    assert_close(pretrained(name, pretrained_cfg_overlay={"file": file}).state_dict(), expected, rtol=0, atol=0)
    save_file({key: 1.01 * tensor for key, tensor in load_file(file).items()}, tmp_path / "tuned.safetensors")
    with pytest.raises(ValueError, match=f"an update to the weights of {repository_of(name)}"):
        pretrained(name, pretrained_cfg_overlay={"file": str(tmp_path / "tuned.safetensors")})


@pytest.mark.parametrize("name", NAMES)
def test_other_channels_and_sizes_keep_the_function(name):
    grey = torch.randn(1, 1, 224, 336)
    expected = pretrained(name).forward_features(grey.expand(-1, 3, -1, -1))
    assert_close(pretrained(name, in_chans=1, img_size=448).forward_features(grey), expected, rtol=0, atol=0.01)


@pytest.mark.ci
def test_one_name_gives_a_pyramid_and_a_panorama_without_seams(cli, tmp_path):
    maps = pretrained(DINO, features_only=True)(torch.randn(1, 3, 96, 160))
    assert [level.shape[2:] for level in maps] == [(24, 40), (12, 20), (6, 10), (3, 5)]

    # The period is no multiple of a tile, so each repeat meets the windows at another place.
    frame = np.asarray(PHOTOS[0].resize((21 * 14, 224)))
    Image.fromarray(np.tile(frame, (1, 4, 1))).save(tmp_path / "wide.png")
    assert cli("embed", DINO, tmp_path / "wide.png", "--dense", "--out", tmp_path / "f.npz")[0] == 0
    _, second, third, _ = torch.from_numpy(np.load(tmp_path / "f.npz")["features_0"]).float().split(21, dim=1)
    assert torch.cosine_similarity(second, third, dim=-1).mean(dim=0).min() > 0.95
