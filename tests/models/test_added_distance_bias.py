"""Weights that were trained without the distance bias load with it, and are then saved with it."""

import pytest
import timm
import torch
from support import from_state, sharpen, small
from timm.models import save_for_hf
from torch.testing import assert_close

from timm_rope_vit import convert, export

VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 5}


def load(folder, **options):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("vit_rope_axial_tiny", {"rope_coords": "rescaled"}, (24, 12)),
        ("swin_rope_mixed_tiny", {}, (24, 12)),
        ("vit_rope_mixed_tiny", {"patch_size": (2, 4, 4)}, (6, 24, 12)),
    ],
)
def test_it_is_added_on_loading_or_by_convert_and_then_saved(name, options, size, tmp_path):
    plain, x = small(name, **options), torch.randn(2, 3, *size)
    expected = small(name, rel_bias="alibi", **options)
    assert not expected.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    assert (expected(x) - plain(x)).abs().max() > 1e-2
    export(plain, tmp_path / "plain")
    with pytest.warns(UserWarning, match="need fine-tuning"):
        loaded = load(tmp_path / "plain", rel_bias="alibi")
    with pytest.raises(ValueError, match="exact=False"):
        convert(plain, rel_bias="alibi")
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        converted = convert(plain, rel_bias="alibi", exact=False)
    export(loaded, tmp_path / "biased")
    for model in (loaded, converted, load(tmp_path / "biased")):
        assert torch.equal(model(x), expected(x))
    resized = load(tmp_path / "biased", img_size=size)  # distances are still counted in the training grid's patches
    assert torch.equal(resized(x), expected(x))


def test_the_command_adds_it_to_a_timm_model(cli, tmp_path):
    source, x = sharpen(timm.create_model("vit_tiny_patch16_224", **VIT)), torch.randn(1, 3, 16, 16)
    save_for_hf(source, tmp_path / "source", model_args=VIT, safe_serialization=True)
    assert cli("convert", tmp_path / "source", tmp_path / "out", "--rel-bias", "alibi", "--inexact")[0] == 0
    places = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    bias = -torch.tensor([1, 1 / 8])[:, None, None] * torch.cdist(places, places)
    expected = source(x, attn_mask=torch.nn.functional.pad(bias, (1, 0, 1, 0))[None])
    assert_close(load(tmp_path / "out")(x), expected, rtol=0, atol=2e-5)


def test_it_neither_replaces_a_table_nor_hides_a_damaged_file():
    with pytest.raises(ValueError, match=r"has extra .*rel_bias\.table"):
        from_state("vit_relbias_tiny", small("vit_relbias_tiny").state_dict(), rel_bias="alibi")
    state = small("vit_rope_mixed_tiny", rel_bias="alibi").state_dict()
    del state["blocks.1.attn.rel_bias.train_grid"]
    with pytest.raises(ValueError, match=r"lacks .*train_grid"):
        from_state("vit_rope_mixed_tiny", state, rel_bias="alibi")
