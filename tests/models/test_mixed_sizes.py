"""In a padded or a NaFlex batch, each image gets what it gets alone."""

import pytest
import torch
import torch.nn.functional as F
from designs import DESIGNS, SIZES, SWINS, VITS, WHOLE_PATCHES, images_of, model_of, naflex, padded
from support import TINY, among, gradients, small
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from timm_rope_vit import set_attention_backend


def assert_as_alone(logits, model, images):
    alone, leaves = torch.cat([model(image[None]) for image in images]), [*images, *model.parameters()]
    for got, want in zip((logits, *gradients(logits, leaves)), (alone, *gradients(alone, leaves)), strict=True):
        assert_close(got, want, rtol=0, atol=1e-4 * max(1, want.abs().max().item()))


def assert_maps_as_alone(maps, alone, channels_last=False):
    """Each image's own map lies in the corner, and zeros around it."""
    for batched, own in zip(maps, alone, strict=True):
        batched, own = (x.movedim(-1, 0) if channels_last else x for x in (batched, own[0]))
        corner = tuple(map(slice, own.shape))
        assert_close(batched[corner], own, rtol=1e-4, atol=1e-4)
        assert batched.count_nonzero() == batched[corner].count_nonzero()


@pytest.mark.parametrize("design", DESIGNS)
def test_logits_and_gradients_in_a_padded_batch(design):
    model, images = model_of(design), images_of(SIZES)
    x, sizes = padded(images)
    assert_as_alone(model(x, image_sizes=sizes), model, images)


@pytest.mark.parametrize("design", ["table", "alibi", "windows", "sam", "registered"])
def test_a_padded_batch_in_blocks_and_in_plain_math(design, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", 0)
    model, images = model_of(design), images_of(SIZES)
    for backend in ("auto", "math"):
        set_attention_backend(backend)
        x, sizes = padded(images)
        assert_as_alone(model(x, image_sizes=sizes), model, images)


@pytest.mark.parametrize("design", ["rescaled", "windows", "sam", "swin axial", "swinv2"])
@torch.no_grad()
def test_features_and_intermediates_in_a_padded_batch(design):
    model, images = model_of(design), images_of(SIZES)
    x, sizes = padded(images, torch.inf)
    features, maps = model.forward_intermediates(x, norm=True, image_sizes=sizes)
    assert torch.equal(model.forward_features(x, image_sizes=sizes), features)
    alone = [model.forward_intermediates(image[None], norm=True) for image in images]
    for level, batched in enumerate(maps):
        assert_maps_as_alone(batched, [own[level] for _, own in alone])
    own = [features for features, _ in alone]
    if features.ndim == 4:
        assert_maps_as_alone(features, own, channels_last=design in SWINS)
    else:
        real = features.any(dim=2)
        assert_close(features[real], torch.cat(own, dim=1)[0], rtol=1e-4, atol=1e-4)
        valid = real[:, model.num_prefix_tokens :]
        assert_close(model.forward_head(features, patch_valid=valid), model(x, image_sizes=sizes))


@pytest.mark.parametrize(
    ("design", "options"),
    [("axial", {}), ("swin table", {}), ("table", {"pyramid": True, "patch_size": 7}), ("axial", {"pyramid": True})],
)
@torch.no_grad()
def test_features_only_in_a_padded_batch(design, options):
    model, images = model_of(design, features_only=True, **options), images_of(SIZES)
    x, sizes = padded(images)
    alone = zip(*(model(image[None]) for image in images), strict=True)
    for maps, own in zip(model(x, image_sizes=sizes), alone, strict=True):
        assert_maps_as_alone(maps, own, channels_last=design in SWINS)


@pytest.mark.parametrize("name", [TINY[1], TINY[5]])
def test_clips_of_mixed_lengths(name):
    window = {"window_size": (2, 3, 3)} if name.startswith("swin") else {"rel_bias": "table", "abs_pos": True}
    model = small(name, img_size=(4, 8, 8), patch_size=(2, 4, 4), **window)
    clips = images_of([(7, 9, 14), (2, 17, 5)])
    x, sizes = padded(clips)
    assert_as_alone(model(x, image_sizes=sizes), model, clips)


@pytest.mark.parametrize("design", among(DESIGNS, quick=["windows", "swin axial"]))
def test_a_padded_batch_with_checkpointing_and_autocast(design):
    model, images = model_of(design), images_of(SIZES)
    x, sizes = padded(images)
    expected = model(x, image_sizes=sizes.tolist())
    model.set_grad_checkpointing()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x, image_sizes=sizes)
    assert_close(mixed.float(), expected, rtol=0, atol=0.2)
    assert all(gradient.isfinite().all() for gradient in gradients(mixed, model.parameters()))


@pytest.mark.parametrize("design", among(["rescaled", "table", "sam", "swin axial"], ci=["table"]))
@torch.no_grad()
def test_one_script_graph_or_program_serves_any_image_sizes(design):
    model, (x, sizes) = model_of(design), padded(images_of(SIZES), 7.0)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    program = torch.export.export(model, (x,), {"image_sizes": sizes}).module()
    for captured in (torch.jit.script(model), compiled, program):
        for own in (sizes, sizes.flip(0)):
            assert_close(captured(x, image_sizes=own), model(x, image_sizes=own), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("design", ["axial", "swin table"])
@pytest.mark.parametrize(
    "sizes", [[[8, 8]], [[8, 8], [8, 17]], [[13, 8], [8, 8]], [[0, 8], [8, 8]], [[8.0, 8.0]] * 2, [[8, 8, 8]] * 2]
)
def test_sizes_that_do_not_fit_the_batch_are_refused(design, sizes):
    with pytest.raises(ValueError, match="image_sizes must"):
        model_of(design)(torch.zeros(2, 3, 12, 16), image_sizes=torch.tensor(sizes))


@pytest.mark.parametrize("row", [tuple, torch.Size, torch.tensor])
def test_sizes_may_be_a_list_of_rows(row):
    model, batch, sizes = model_of("rescaled"), torch.randn(2, 3, 12, 16), [(12, 9), (5, 16)]
    assert_close(model(batch, image_sizes=[row(size) for size in sizes]), model(batch, image_sizes=torch.tensor(sizes)))


@pytest.mark.parametrize("design", VITS)
def test_logits_and_gradients_in_a_naflex_batch(design):
    model, images = model_of(design), images_of(WHOLE_PATCHES)
    assert_as_alone(model(naflex(images)), model, images)


@pytest.mark.parametrize("design", ["rescaled", "windows"])
@torch.no_grad()
def test_naflex_features_in_any_order_and_patch_shape(design):
    model, images = model_of(design), images_of(WHOLE_PATCHES)
    batch, order, prefix = naflex(images), torch.randperm(30), model.num_prefix_tokens
    features, maps = model.forward_intermediates(batch, 1)
    for image, tokens in zip(images, features, strict=True):
        alone = model.forward_features(image[None])[0]
        assert_close(tokens, F.pad(alone, (0, 0, 0, len(tokens) - len(alone))), rtol=1e-4, atol=1e-4)
    assert_maps_as_alone(maps[0], [model.forward_intermediates(image[None], 1)[1][0] for image in images])
    shuffled = {key: batch[key][:, order] for key in ("patches", "patch_coord", "patch_valid")}
    shuffled["patches"] = shuffled["patches"].unflatten(2, (4, 4, 3))
    assert_close(model.forward_features(shuffled)[:, prefix:], features[:, prefix:][:, order], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("design", ["rescaled", "alibi"])
def test_patch_dropout_lets_no_padding_in(design):
    model, images = model_of(design, patch_drop_rate=0.5).train(), images_of(WHOLE_PATCHES)
    x, sizes = padded(images)
    for logits in (model(naflex(images)), model(x, image_sizes=sizes)):
        assert all(value.isfinite().all() for value in (logits, *gradients(logits, model.parameters())))


class CountOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("design", ["rescaled", "table", "mlp", "alibi", "sam"])
def test_more_naflex_samples_take_no_more_operations(design):
    model, counts = model_of(design), []
    for sizes in (WHOLE_PATCHES[:2], [*WHOLE_PATCHES, (12, 20), (20, 8)]):
        batch = naflex(images_of(sizes))
        with torch.no_grad(), CountOperations() as operations:
            model(batch)
        counts.append(operations.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("design", "changes", "message"),
    [
        ("swin table", {}, "Only the ViTs"),
        ("axial", {"patches": torch.zeros(4, 30, 8, 8, 3)}, r"patches of \(4, 4, 3\)"),
        ("axial", {"patch_coord": torch.zeros(4, 30, 2)}, "must be integers"),
        ("axial", {"patch_valid": torch.zeros(4, 30).bool()}, "needs a valid patch"),
    ],
)
def test_a_naflex_batch_that_cannot_be_served_is_refused(design, changes, message):
    with pytest.raises(ValueError, match=message):
        model_of(design)(naflex(images_of(WHOLE_PATCHES)) | changes)
