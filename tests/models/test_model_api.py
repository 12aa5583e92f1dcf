import inspect
import json

import pytest
import timm
import torch
from support import ROOT, SWINS, TINY, VITS, python, small, small_args
from timm.models._hub import save_for_hf
from timm.optim import create_optimizer_v2
from torch.testing import assert_close

from timm_rope_vit.models.entrypoints import ENTRYPOINTS


def round_trip(model, folder):
    save_for_hf(model, folder, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.ci
def test_importing_needs_no_optional_library():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['xformers', 'triton', 'matplotlib']))"
    code = f"{blocked}; import timm, timm_rope_vit, torch; print(timm.create_model('{VITS[1]}', depth=1)"
    assert python(code + "(torch.zeros(1, 3, 32, 32)).shape[1])").strip() == "1000"


def test_defaults_are_frozen():
    """Saved models depend on these. A new argument may be added only with a default that changes nothing."""
    frozen = json.loads((ROOT / "tests/frozen/defaults.json").read_text())
    assert set(frozen["entrypoints"]) <= set(ENTRYPOINTS)
    for name, preset in frozen["entrypoints"].items():
        backbone, own = ENTRYPOINTS[name]
        defaults = {key: parameter.default for key, parameter in inspect.signature(backbone).parameters.items()}
        assert (frozen[backbone.__name__] | preset).items() <= json.loads(json.dumps(defaults | own)).items(), name


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(
    "position",
    [
        {},
        {"rope": "axial", "rope_theta": 1234, "rope_axes": "yx", "rope_coords": "rescaled", "img_size": (12, 20)},
        {"rope": "mixed", "rope_coords": "centered", "rel_bias": "table", "abs_pos": True, "img_size": (20, 12)},
        {"rope": "none", "rel_bias": "none"},
    ],
)
def test_save_for_hf_gives_back_identical_logits(name, position, tmp_path):
    model, x = small(name, **position), torch.randn(1, 3, 24, 30)
    reloaded = round_trip(model, tmp_path)
    assert torch.equal(reloaded(x), model(x))
    assert reloaded.pretrained_cfg["input_size"] == (3, *model.patch_embed.img_size)


@pytest.mark.parametrize("name", TINY)
def test_resizing_keeps_the_function_at_the_new_size_and_the_training_grid(name, tmp_path):
    position = {"rope_coords": "rescaled", "abs_pos": True}
    model, x = small(name, **position), torch.randn(1, 3, 24, 40)
    expected = model(x)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    save_for_hf(model, tmp_path / "before", safe_serialization=True)
    model.set_input_size((24, 40))
    resized = small_args(name) | position | {"img_size": (24, 40)}
    for other in (
        model,
        round_trip(model, tmp_path / "after"),
        timm.create_model(f"local-dir:{tmp_path / 'before'}", pretrained=True, img_size=(24, 40)),
        timm.create_model(name, checkpoint_path=tmp_path / "weights.pth", **resized),
    ):
        assert_close(other.eval()(x), expected)
        assert timm.data.resolve_model_data_config(other)["input_size"] == (3, 24, 40)
        assert all(grid.tolist() == [4, 4] for key, grid in other.state_dict().items() if key.endswith("train_grid"))


@pytest.mark.parametrize("name", TINY)
def test_a_new_patch_size_and_pooling_are_saved(name, tmp_path):
    model, x = small(name, abs_pos=True), torch.randn(1, 3, 32, 32)
    model.set_input_size(32, patch_size=8)
    model.reset_classifier(3, "max")
    assert torch.equal(round_trip(model, tmp_path)(x), model(x))


@pytest.mark.parametrize("name", SWINS)
def test_the_window_changes_when_asked(name, tmp_path):
    model, x = small(name), torch.randn(1, 3, 24, 24)
    save_for_hf(model, tmp_path / "before", safe_serialization=True)
    before = model(x)
    model.set_input_size(24, window_ratio=2)
    assert model.window_sizes == [(6, 6), (6, 6)]
    assert not torch.allclose(model(x), before)
    assert torch.equal(round_trip(model, tmp_path / "after")(x), model(x))
    assert_close(
        timm.create_model(f"local-dir:{tmp_path / 'before'}", pretrained=True, window_size=6).eval()(x), model(x)
    )


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(("last", "prune_norm", "prune_head"), [(0, False, True), (1, True, False), (1, False, True)])
def test_a_pruned_model_reloads(name, last, prune_norm, prune_head, tmp_path):
    model, x = small(name), torch.randn(1, 3, 16, 24)
    model.prune_intermediate_layers([last], prune_norm, prune_head)
    assert torch.equal(round_trip(model, tmp_path)(x), model(x))


def test_token_avg_pools_the_class_token_beside_the_mean(tmp_path):
    model, x = small("vit_rope_axial_tiny", reg_tokens=2), torch.randn(2, 3, 16, 24)
    model.reset_classifier(3, "token_avg")
    tokens = model.forward_features(x)
    assert_close(model.forward_head(tokens, pre_logits=True), torch.cat((tokens[:, 0], tokens[:, 3:].mean(1)), 1))
    assert torch.equal(round_trip(model, tmp_path)(x), model(x))


def test_the_coordinate_rule_can_be_switched_on_trained_weights(tmp_path):
    model = small("vit_rope_mixed_tiny")
    save_for_hf(model, tmp_path, safe_serialization=True)
    rescaled = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, rope_coords="rescaled").eval()
    trained, doubled = torch.randn(1, 3, 16, 16), torch.randn(1, 3, 32, 32)
    assert torch.equal(rescaled(trained), model(trained))
    for block in model.blocks:
        block.attn.rope.freqs.data /= 2
    assert_close(rescaled(doubled), model(doubled))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("features_only", [False, True])
@pytest.mark.parametrize("layer_decay", [None, 0.5])
def test_position_stays_out_of_weight_decay_and_decays_with_its_block(name, features_only, layer_decay):
    model = small(name, abs_pos=True, features_only=features_only)
    optimizer = create_optimizer_v2(model, "adamw", weight_decay=0.1, layer_decay=layer_decay)
    group_of = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    parameters = dict(model.named_parameters())
    decayed = {key for key, parameter in parameters.items() if group_of[parameter]["weight_decay"]}
    assert decayed == {key for key, parameter in parameters.items() if key.endswith("weight") and parameter.ndim > 1}
    scales = []
    for key in [key for key in parameters if key.endswith(("freqs", "table"))]:
        scales.append(group_of[parameters[key]].get("lr_scale"))
        assert scales[-1] == group_of[parameters[key.split("attn.")[0] + "attn.qkv.weight"]].get("lr_scale")
    assert layer_decay is None or len(set(scales)) == len(scales)


@pytest.mark.parametrize("name", TINY)
def test_features_only_scripts_and_has_timms_layout(name):
    model, x = small(name, features_only=True), torch.randn(1, 3, 16, 24)
    expected = [(1, 8, 12, 16), (1, 4, 6, 32)] if name in SWINS else [(1, 32, 4, 6)] * 2
    assert [feature.shape for feature in model(x)] == expected
    assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("name", VITS)
def test_the_order_of_kept_patches_does_not_matter(name):
    model, x = small(name, abs_pos=True, reg_tokens=2), torch.randn(2, 3, 12, 20)
    order = torch.stack([torch.randperm(15), torch.randperm(15)])
    full, shuffled = model.forward_features(x), model.forward_features(x, keep_indices=order)
    assert_close(shuffled[:, :3], full[:, :3])
    assert_close(shuffled[:, 3:], full[:, 3:].take_along_dim(order[..., None], dim=1))


@pytest.mark.parametrize("name", VITS)
def test_patch_dropout_runs_on_the_kept_positions(name):
    model, x, kept = small(name, patch_drop_rate=0.5).train(), torch.randn(2, 3, 16, 24), []
    with model.patch_drop.register_forward_hook(lambda module, inputs, output: kept.append(output[1])):
        dropped = model.forward_features(x)
    assert dropped.shape == (2, 1 + 12, 32)
    assert model.forward_intermediates(x, 1, intermediates_only=True)[0].shape == (2, 32, 4, 6)
    assert_close(dropped, model.eval().forward_features(x, kept[0]))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("assign", [False, True])
def test_built_on_meta_and_then_loaded(name, assign):
    position = {"rope_coords": "rescaled", "abs_pos": True}
    model, x = small(name, **position), torch.randn(1, 3, 20, 28)
    with torch.device("meta"):
        empty = timm.create_model(name, **small_args(name) | position).eval()
    (empty if assign else empty.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    assert torch.equal(empty(x), model(x))


@pytest.mark.parametrize("name", TINY)
def test_init_weights_fills_everything_after_to_empty(name):
    arguments = small_args(name) | {"abs_pos": True}
    model = timm.create_model(name, device="meta", **arguments).to_empty(device="cpu")
    for tensor in model.state_dict().values():
        tensor.fill_(-77)
    model.init_weights()
    assert not any((tensor == -77).any() for tensor in model.state_dict().values())
    assert_close(dict(model.named_buffers()), dict(timm.create_model(name, **arguments).named_buffers()))
