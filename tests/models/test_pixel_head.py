import pytest
import timm
import torch
import torch.nn.functional as F
from support import from_state, small
from torch.testing import assert_close

from timm_rope_vit import convert, export

NAME = "vit_relbias_tiny"


def segmenter(**arguments):
    return small(NAME, pixel_head_chans=6, **arguments)


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (13, 30)])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"window_size": 2, "reg_tokens": 2},
        {"neck_chans": 8, "class_token": False},
        {"patch_size": 3, "global_pool": "map"},
    ],
)
def test_every_pixel_gets_logits_and_every_parameter_a_gradient(arguments, size):
    model, images = segmenter(**arguments), torch.randn(2, 3, *size)
    logits = model(images)
    assert logits.shape == (2, 5, *size)
    padding = [amount for side in reversed(size) for amount in (0, -side % model.patch_embed.patch_size[0])]
    assert_close(logits, model(F.pad(images, padding))[..., : size[0], : size[1]])
    logits.sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
@pytest.mark.parametrize("record", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_recorded_segmenter_computes_the_same(record):
    model, images = segmenter(), torch.randn(2, 3, 13, 30)
    assert_close(record(model)(images), model(images))


def test_pretrained_weights_take_a_new_head_and_lose_it_again(tmp_path):
    classifier, images = small(NAME), torch.randn(2, 3, 16, 20)
    export(classifier, tmp_path / "classifier", labels=list("abcde"))
    model = timm.create_model(f"local-dir:{tmp_path / 'classifier'}", pretrained=True, pixel_head_chans=6).eval()
    assert not model.pretrained_cfg.get("label_names")
    assert_close(model.forward_features(images), classifier.fc_norm(classifier.forward_features(images)))

    export(model, tmp_path / "segmenter", labels=list("vwxyz"))
    saved = f"local-dir:{tmp_path / 'segmenter'}"
    assert_close(convert(saved)(images), model(images))
    other_classes = timm.create_model(saved, pretrained=True, num_classes=2).eval()
    assert_close(other_classes.pixel_head.state_dict(), model.pixel_head.state_dict())
    assert other_classes(images).shape == (2, 2, 16, 20)
    assert len(timm.create_model(saved, pretrained=True, features_only=True)(images)) == 2
    assert timm.create_model(saved, pretrained=True, pixel_head_chans=0, num_classes=3)(images).shape == (2, 3)


def test_a_segmenters_weights_do_not_pass_for_a_classifiers():
    with pytest.raises(ValueError, match="has extra pixel_head"):
        from_state(NAME, segmenter().state_dict(), global_pool="token")


def test_what_a_segmenter_cannot_do_is_refused():
    model, images = segmenter(), torch.randn(1, 3, 16, 16)
    with pytest.raises(ValueError, match="no image_sizes"):
        model(images, image_sizes=torch.tensor([[8, 8]]))
    with pytest.raises(ValueError, match="pools nothing"):
        model.forward_head(model.forward_features(images))
    with pytest.raises(ValueError, match="keeps its channels"):
        convert(model, in_chans=1)


@pytest.mark.parametrize("scales", [[1], [1, 2], [0.125, 0.25]], ids=str)
def test_a_head_with_scales_gives_logits_of_the_images_size_and_survives_saving(scales, tmp_path):
    model, images = segmenter(pixel_head_scales=scales, window_size=2), torch.randn(2, 3, 13, 70)
    export(model, tmp_path)
    logits = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images)
    assert logits.shape == (2, 5, 13, 70)
    assert_close(logits, model(images))


def test_log_sum_exp_pools_the_scores_of_the_valid_patches():
    model, images = small("vit_rope_axial_tiny", global_pool="lse", lse_scale=3), torch.randn(2, 3, 16, 24)
    scores = model.head(model.forward_features(images[:, :, :8])[:, 1:]).double()
    expected = 3 * scores.exp().mean(dim=1).log()
    assert_close(model(images[:, :, :8]).double(), expected, rtol=0, atol=1e-5)
    assert_close(model(images, image_sizes=torch.tensor([[8, 24]] * 2)).double(), expected, rtol=0, atol=1e-4)
