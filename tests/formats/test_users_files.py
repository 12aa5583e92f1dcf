"""A user's own file: what it cannot show is stated, warned of or refused, and trainers' wrappings come off."""

import pytest
import timm
import torch
from support import SMALL_VIT, from_state, sharpen, small, small_args
from torch.testing import assert_close
from yacs.config import CfgNode

AXIAL, MIXED = "vit_rope_axial_small", "vit_rope_mixed_small"
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def timms(name="vit_small_patch16_rope_224", **kwargs):
    return sharpen(timm.create_model(name, **SMALL_VIT | {"num_classes": 5} | kwargs))


def as_deit3_saves(model):
    return {key.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2"): v for key, v in model.items()}


def from_file(name, file):
    overlay = {"file": str(file), "num_classes": 5}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **small_args(name)).eval()


@pytest.mark.parametrize(("indexing", "axes"), [("xy", "xy"), ("ij", "yx")])
@pytest.mark.parametrize(("name", "twin"), [(AXIAL, "rope"), (MIXED, "rope_mixed")])
def test_explicit_arguments_win(name, twin, indexing, axes):
    source = timms(f"vit_small_patch16_{twin}_224", rope_temperature=10_000.0, rope_grid_indexing=indexing)
    model = from_state(name, source.state_dict(), rope_theta=10_000, rope_axes=axes)
    assert_close(model(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


def test_what_the_arguments_leave_open_is_named():
    source = timms(rope_temperature=10_000.0)
    with pytest.warns(UserWarning, match="Assuming rope_axes='xy';"):
        model = from_state(AXIAL, source.state_dict(), rope_theta=10_000)
    assert_close(model(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


def test_a_file_unlike_the_tags_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"does not record its rope_theta or rope_axes.*Pass the values"):
        from_state(AXIAL, timms(rope_temperature=10_000.0).state_dict())
    with pytest.raises(ValueError, match="does not record its rope_axes"):
        from_state(MIXED, timms("vit_small_patch16_rope_mixed_224").state_dict())


def test_deit3_is_not_given_rope_in_silence():
    source = timms("deit3_small_patch16_224")
    state = as_deit3_saves(source.state_dict())
    with pytest.raises(ValueError, match='rope="none" if it has no RoPE'):
        from_state("vit_rope_axial_ape_small", state)
    assert_close(from_state("vit_rope_axial_ape_small", state, rope="none")(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


@pytest.mark.parametrize("has_embedding", [False, True])
def test_axial_weights_under_the_keys_of_timms_plain_vit_ask_for_their_theta(has_embedding):
    source = timms("vit_small_patch16_rope_ape_224" if has_embedding else "vit_small_patch16_rope_224")
    name = "vit_rope_axial_ape_small" if has_embedding else AXIAL
    state = {
        key.replace("gamma_1", "ls1.gamma").replace("gamma_2", "ls2.gamma"): t for key, t in source.state_dict().items()
    }
    with pytest.raises(ValueError, match="pass its rope_theta, such as rope_theta=100"):
        from_state(name, state)
    assert_close(from_state(name, state, rope_theta=100)(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "twin", "options"),
    [
        ("swin_relbias_tiny", "swin_tiny_patch4_window7_224", {}),
        ("swinv2_relbias_tiny", "swinv2_tiny_window8_256", {"pretrained_window_sizes": (0, 0)}),
    ],
)
def test_what_simmim_adds_for_pretraining_is_left_out(name, twin, options):
    source = sharpen(timm.create_model(twin, **small_args(name)))
    state = source.state_dict() | {"mask_token": torch.zeros(1, 1, 16)}
    state = {f"encoder.{key.replace('cpb_mlp', 'rpe_mlp')}": tensor for key, tensor in state.items()}
    with pytest.warns(UserWarning, match="leaves out decoder"):
        model = from_state(name, {"model": state | {"decoder.0.bias": torch.zeros(4)}}, **options)
    assert_close(model(IMAGES), source(IMAGES), rtol=0, atol=2e-4)


def test_a_file_built_like_the_tags_loads_with_one_warning():
    state = as_deit3_saves(timm.create_model("deit3_small_patch16_224", img_size=32).state_dict())
    overlay = {"state_dict": state}
    with pytest.warns(UserWarning, match="Assuming rope='axial', rope_theta=100.0, rope_axes='xy'") as caught:
        timm.create_model("vit_rope_axial_ape_small", True, None, overlay, num_classes=3, img_size=32, drop_rate=0.1)
    assert len(caught) == 1


@pytest.mark.parametrize("prefix", ["model.", "backbone.", "model._orig_mod.", "net.encoder."])
def test_keys_under_a_wrapper_prefix_load(prefix):
    for source, name, stated in (
        (small("swin_rope_mixed_tiny"), "swin_rope_mixed_tiny", {}),
        (timms(), AXIAL, {"rope_theta": 100, "rope_axes": "xy"}),
    ):
        state = {prefix + key: tensor for key, tensor in source.state_dict().items()}
        model = from_state(name, {"state_dict": state, "epoch": 3}, **stated)
        assert_close(model(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


def test_what_lies_beside_the_wrapped_model_is_named():
    source = small(MIXED)
    state = {f"student.{key}": tensor for key, tensor in source.state_dict().items()}
    with pytest.warns(UserWarning, match="under 'student.', which leaves out loss.weight"):
        assert torch.equal(from_state(MIXED, state | {"loss.weight": torch.ones(5)})(IMAGES), source(IMAGES))
    with pytest.raises(ValueError, match=r"several models, under 'student\.' and 'teacher\.'"):
        from_state(MIXED, state | {key.replace("student", "teacher"): tensor for key, tensor in state.items()})


def test_a_fine_tuned_classifier_that_fits_is_kept():
    tuned = small(MIXED)
    overlay = {"state_dict": tuned.state_dict(), "label_names": [str(index) for index in range(1000)]}
    model = timm.create_model(MIXED, pretrained=True, pretrained_cfg_overlay=overlay, **small_args(MIXED))
    assert torch.equal(model.head.weight, tuned.head.weight)
    assert "label_names" not in model.pretrained_cfg


class MarksAFile:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_yacs_settings_beside_the_weights_load_but_other_objects_do_not(tmp_path):
    name, settings = "swin_rope_mixed_tiny", CfgNode({"MODEL": {"DEPTHS": [2, 2], "BETAS": (0.9, 0.99)}, "SEED": 0})
    source = small(name)
    settings.freeze()
    torch.save({"model": source.state_dict(), "config": settings, "epoch": 299}, tmp_path / "good.pth")
    assert torch.equal(from_file(name, tmp_path / "good.pth")(IMAGES), source(IMAGES))

    dict.__setitem__(settings, "HOOK", MarksAFile(tmp_path / "ran"))
    torch.save({"model": source.state_dict(), "config": settings}, tmp_path / "bad.pth")
    with pytest.raises(RuntimeError, match="blocked"):
        from_file(name, tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["timm", "Meta", "Meta's trainer"])
@pytest.mark.parametrize("registers", [0, 4])
def test_a_dinov2_file_loads(layout, registers):
    source = timms("vit_small_patch14_reg4_dinov2" if registers else "vit_small_patch14_dinov2")
    state = source.state_dict()
    if layout != "timm":
        state["mask_token"] = torch.zeros(1, 32)
        if registers:  # Meta embeds the class token's position, and not the registers'
            state["register_tokens"], shift = state.pop("reg_token"), torch.randn(1, 1, 32)
            state |= {"cls_token": state["cls_token"] - shift, "pos_embed": torch.cat((shift, state["pos_embed"]), 1)}
    if layout == "Meta's trainer":
        state = {"teacher": {"backbone." + key.replace("blocks.", "blocks.0."): t for key, t in state.items()}}
    model = from_state("vit_pyramid_dinov2_small", state, reg_tokens=registers)
    assert_close(model(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


@pytest.mark.parametrize("added", [{"rope": "mixed"}, {"rel_bias": "table"}, {"rope": "mixed", "abs_pos": True}])
@pytest.mark.parametrize("name", ["vit_rope_axial_tiny", "swin_relbias_tiny"])
def test_an_encoding_that_is_added_by_name_starts_neutral(name, added):
    source = small(name)
    assert_close(from_state(name, source.state_dict(), **added)(IMAGES), source(IMAGES), rtol=0, atol=2e-5)


def test_a_tags_axial_rope_becomes_mixed_but_a_files_is_not_dropped(publish):
    source = timms()
    publish(source.state_dict())
    model = timm.create_model(AXIAL, True, None, {"num_classes": 5}, rope="mixed", **SMALL_VIT).eval()
    assert_close(model(IMAGES), source(IMAGES), rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match=r"lacks .*rope"):
        from_state(AXIAL, source.state_dict(), rope="mixed", rope_theta=100, rope_axes="xy")
