"""The format that stock timm loads. timm's own classes are the oracle."""

import json

import pytest
import timm
import torch
from support import contents, image_folder, save_run, small
from torch.testing import assert_close

import timm_rope_vit
from timm_rope_vit.system.outputs import LEDGER

AXIAL, MIXED, TABLE = "vit_rope_axial_tiny", "vit_rope_mixed_tiny", "vit_relbias_tiny"
SWIN, SWINV2 = "swin_relbias_tiny", "swinv2_relbias_tiny"
ANY_SIZE = [
    (AXIAL, {}),
    (AXIAL, {"abs_pos": True, "rope_axes": "yx", "rope_theta": 30.0, "reg_tokens": 2, "init_values": 0}),
    (AXIAL, {"coords": "rescaled", "global_pool": "avg", "class_token": False, "qk_norm": True}),
    (AXIAL, {"rope_coords": "centered", "rope_axes": "yx", "norm_eps": 1e-5, "swiglu_mlp": True}),
    (AXIAL, {"swiglu_mlp": True, "scale_mlp_norm": True, "scale_attn_norm": True}),
    (AXIAL, {"rope": "none", "abs_pos": True, "global_pool": "map", "act_layer": "gelu_tanh"}),
    (AXIAL, {"rope": "none", "abs_pos": True, "pre_norm": True, "norm_eps": 1e-5, "act_layer": "quick_gelu"}),
    (AXIAL, {"rope": "none", "abs_pos": True, "swiglu_mlp": True, "num_classes": 0}),
    (MIXED, {}),
    (MIXED, {"abs_pos": True, "rope_axes": "yx", "img_size": (16, 24), "in_chans": 1}),
]
ONE_SIZE = [
    (MIXED, {"rope_coords": "rescaled"}),
    (MIXED, {"abs_pos": True, "pos_embed_antialias": False}),
    (MIXED, {"abs_pos": True, "coords": "index"}),
    (AXIAL, {"abs_pos": True, "coords": "index", "img_size": (8, 56)}),  # a wider probe would find no difference
    (AXIAL, {"window_size": 9}),
    (TABLE, {}),
    (TABLE, {"abs_pos": True, "global_pool": "avg", "img_size": (16, 24)}),
    (TABLE, {"class_token": False, "global_pool": "avg", "fc_norm": False}),
    (TABLE, {"rel_bias": "mlp"}),
    (TABLE, {"window_size": 4, "coords": "index"}),
    (SWIN, {}),
    (SWIN, {"window_size": 8}),
    (SWINV2, {}),
    (SWINV2, {"window_size": 8, "pretrained_window_sizes": [6, 0]}),
]


def without_key_bias(model):
    for name, bias in model.state_dict().items():
        if name.endswith("qkv.bias"):
            bias.chunk(3)[1].zero_()
    return model


def exported(model, folder, **options):
    timm_rope_vit.export(model, folder, format="timm", **options)
    stock = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert type(stock).__module__.startswith("timm.")
    return stock


@pytest.mark.parametrize(("name", "options"), ANY_SIZE + ONE_SIZE, ids=str)
def test_the_copy_is_equal_at_the_sizes_that_its_card_names_and_converts_back(name, options, tmp_path):
    model = small(name, **options)
    if name == SWINV2:
        without_key_bias(model)
    stock, card = exported(model, tmp_path / "m"), (tmp_path / "m/README.md").read_text()
    x, other = torch.randn(2, model.in_chans, *model.patch_embed.img_size), torch.randn(2, model.in_chans, 45, 10)
    assert_close(stock(x), model(x), rtol=0, atol=1e-4)
    assert_close(timm_rope_vit.convert(tmp_path / "m")(x), model(x), rtol=0, atol=1e-4)
    assert "import timm_rope_vit" not in card
    if (name, options) in ANY_SIZE:
        assert "at any size" in card
        assert_close(stock(other), model(other), rtol=0, atol=1e-4)
    else:
        assert "takes no other size" in card
        with pytest.raises(AssertionError, match="doesn't match"):
            stock(other)


@pytest.mark.parametrize("options", [{"rope_coords": "rescaled"}, {"abs_pos": True, "pos_embed_antialias": False}])
def test_a_model_that_was_trained_off_its_stored_grid_is_copied_at_the_trained_size(options, tmp_path):
    model, x = small(MIXED, **options), torch.randn(2, 3, 24, 32)
    stock = exported(model, tmp_path / "m", data_config={"input_size": (3, 24, 32)})
    assert_close(stock(x), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("swin_rope_mixed_tiny", {}, "rope='mixed'"),
        (TABLE, {"rel_bias": "alibi"}, "rel_bias='alibi'"),
        (TABLE, {"rope": "axial"}, "rel_bias='table'"),
        (TABLE, {"reg_tokens": 2}, "reg_tokens=2|rel_bias='table'"),
        (AXIAL, {"global_pool": "token_avg"}, "global_pool='token_avg'"),
        (AXIAL, {"act_layer": "relu"}, "act_layer='relu'"),
        (AXIAL, {"window_size": 2}, "window_size=2"),
        (AXIAL, {"norm_eps": 0.1}, "norm_eps=0.1"),
        (SWIN, {"img_size": 20}, "img_size"),
        (SWINV2, {}, "a bias on k"),
        ("vit_relbias_sam_base", {"global_attn_indexes": [1]}, "neck_chans=256"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_its_option(name, options, cause, tmp_path):
    with pytest.raises(ValueError, match=f"({cause}).*default format, or onnx"):
        timm_rope_vit.export(small(name, **options), tmp_path / "m", format="timm")
    assert not list(tmp_path.iterdir())


def test_a_run_keeps_its_labels_preprocessing_and_licence_and_can_be_replaced(cli, tmp_path):
    model, out = small(AXIAL), tmp_path / "m"
    run = save_run(tmp_path / "run.pth.tar", model, AXIAL, image_folder(tmp_path / "data", "abcde"))
    code, printed, _ = cli("export", run, out, "--format", "timm", "--license", "mit")
    assert code == 0 and "at any size" in printed
    cfg = timm.create_model(f"local-dir:{out}", pretrained=True).pretrained_cfg
    assert (cfg["label_names"], cfg["license"], list(cfg["mean"])) == (list("abcde"), "mit", [0.1, 0.2, 0.3])
    assert cli("export", run, out, "--overwrite")[0] == 0
    assert cli("predict", out, tmp_path / "data/train/a/0.png")[0] == 0
    assert "Unknown model" in (out / "README.md").read_text().partition("\n# m\n\n")[2].splitlines()[0]


def test_a_model_that_drops_partial_patches_says_that_its_copy_takes_whole_ones(tmp_path):
    model, x = small(AXIAL, abs_pos=True, dynamic_img_pad=False), torch.randn(1, 3, 8, 36)
    assert_close(exported(model, tmp_path)(x), model(x), rtol=0, atol=1e-4)
    card = (tmp_path / "README.md").read_text()
    assert "any multiple of 4 x 4 px" in card and "any size" not in card


@pytest.mark.parametrize("img_size", [16, 22])
@pytest.mark.parametrize("pads", [True, False])
def test_an_input_size_with_partial_patches_is_copied_or_refused_by_name(pads, img_size, tmp_path):
    """As DINOv2's is at 384 px."""
    options, data = {"abs_pos": True, "img_size": img_size, "dynamic_img_pad": pads}, {"input_size": (3, 22, 22)}
    model, x = small(AXIAL, **options), torch.randn(1, 3, 22, 22)
    assert_close(exported(model, tmp_path / "m", data_config=data)(x), model(x), rtol=0, atol=1e-4)
    assert timm_rope_vit.convert(tmp_path / "m").pretrained_cfg["input_size"] == (3, 22, 22)
    if pads:
        with pytest.raises(ValueError, match="whole patches of 4 x 4 px, and 22 x 22 is not"):
            exported(small(AXIAL, pos_embed_antialias=False, **options), tmp_path / "one", data_config=data)


def test_naflex_is_kept_or_refused(tmp_path):
    exported(small(AXIAL), tmp_path / "any", data_config={"max_seq_len": 16})
    assert "naflex=True" in (tmp_path / "any/README.md").read_text()
    with pytest.raises(ValueError, match="max_seq_len=16"):
        exported(small(TABLE), tmp_path / "one", data_config={"max_seq_len": 16})


def test_a_swinv2_still_fits_after_training(tmp_path):
    model, x = without_key_bias(small(SWINV2)), torch.randn(2, 3, 16, 16)
    model(x).square().sum().backward()
    torch.optim.AdamW(model.parameters(), 0.05).step()
    assert_close(exported(model, tmp_path / "m")(x), model(x), rtol=0, atol=1e-4)


def test_someone_elses_timm_folder_is_not_replaced(tmp_path):
    exported(small(AXIAL), out := tmp_path / "m")
    config = json.loads((out / "config.json").read_text())
    del config["written_by"]
    (out / "config.json").write_text(json.dumps(config))
    (out / LEDGER).unlink()
    before = contents(out)
    with pytest.raises(FileExistsError, match="something other than"):
        exported(small(AXIAL), out, overwrite=True)
    assert contents(out) == before
