"""`coords` gives all of a model's encodings one rule at other sizes."""

import pytest
import timm
import torch
from support import from_state, image_folder, small
from torch.testing import assert_close

from timm_rope_vit import RelativeBias, convert, export

MLP = {"rel_bias": "mlp", "rel_bias_dim": 8}
DESIGNS = {
    "table": {},
    "sam": {"rel_bias": "decomposed"},
    "mlp": MLP,
    "swin's mlp": MLP | {"rel_bias_mode": "swin"},
    "alibi": {"rel_bias": "alibi"},
    "rope": {"rel_bias": "none", "rope": "mixed"},
    "embedding": {"rel_bias": "none", "abs_pos": True},
}


@pytest.mark.parametrize("design", DESIGNS)
def test_under_index_a_smaller_image_is_the_corner_of_a_larger_one(design):
    model, x = small("vit_relbias_tiny", coords="index", **DESIGNS[design]), torch.randn(2, 3, 16, 16)
    corner = torch.arange(16).view(4, 4)[:2, :3].flatten().expand(2, -1)
    expected = model.forward_features(x, keep_indices=corner)
    assert_close(model.forward_features(x[..., :8, :12]), expected)
    assert_close(model(x, image_sizes=[(8, 12)] * 2), model.forward_head(expected))
    assert_close(torch.jit.script(model)(x[..., :8, :12]), model.forward_head(expected))


@pytest.mark.parametrize("design", ["table", "mlp", "swin's mlp", "alibi"])
def test_under_rescaled_an_offset_is_a_fraction_of_the_side(design):
    bias = small("vit_relbias_tiny", coords="rescaled", **DESIGNS[design]).blocks[0].attn.rel_bias
    finer, step = (7, 2) if design == "swin's mlp" else (8, 2)  # SwinV2 divides by the side minus one
    middle = slice(finer - 1 - 3 * step, finer + 3 * step, step)
    assert_close(bias([finer, finer])[:, middle, middle], bias([4, 4]))


def test_under_index_a_table_continues_from_its_edge():
    bias = RelativeBias(2, (2, 3), coords="index")
    table = bias([4, 2])
    for dy in range(-3, 4):
        for dx in range(-1, 2):
            assert torch.equal(table[:, dy + 3, dx + 1], bias.table[:, max(-1, min(dy, 1)) + 1, dx + 2])


def test_under_index_an_embedding_is_stretched_only_beyond_its_grid():
    model, x = small("vit_relbias_tiny", rel_bias="none", abs_pos=True), torch.randn(1, 3, 16, 28)
    assert_close(
        from_state("vit_relbias_tiny", model.state_dict(), **DESIGNS["embedding"], coords="index")(x), model(x)
    )


@pytest.mark.parametrize("coords", ["index", "rescaled"])
@pytest.mark.parametrize("design", DESIGNS)
def test_the_rule_survives_converting_resizing_and_saving(design, coords, tmp_path):
    source, x = small("vit_relbias_tiny", **DESIGNS[design]), torch.randn(1, 3, 24, 12)
    model, own_size = convert(source, coords=coords), torch.randn(1, 3, 16, 16)
    assert_close(model(own_size), source(own_size))
    expected = model(x)
    assert_close(
        from_state("vit_relbias_tiny", source.state_dict(), **DESIGNS[design], coords=coords, img_size=(24, 12))(x),
        expected,
    )
    model.set_input_size((24, 12))
    export(model, tmp_path / "model")
    assert_close(timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()(x), expected)


def test_the_commands_take_it(cli, tmp_path):
    export(small("vit_relbias_tiny", num_classes=2), tmp_path / "model", labels=["a", "b"])
    assert cli("convert", tmp_path / "model", tmp_path / "out", "--coords", "index")[0] == 0
    assert timm.create_model(f"local-dir:{tmp_path / 'out'}").blocks[0].attn.rel_bias.keeps_scale
    options = ["--data", image_folder(tmp_path / "data", "ab") / "train", "--sizes", 8, "--out", tmp_path / "sweep"]
    printed = cli("sweep", tmp_path / "model", *options, "--coords", "index", "rescaled")[1]
    assert "index" in printed and "rescaled" in printed


def test_a_rule_that_moves_the_patches_is_not_exact():
    source = small("vit_rope_axial_tiny")
    source.set_input_size(24)
    with pytest.raises(ValueError, match="off its training grid"):
        convert(source, coords="rescaled")


@pytest.mark.parametrize("options", [{"coords": "centered"}, {"coords": "index", "rope_coords": "centered"}])
def test_a_rule_that_cannot_hold_is_refused(options):
    with pytest.raises(ValueError, match="coords"):
        small("vit_rope_axial_tiny", **options)
