"""transformers' backbones, alone and inside task models, against their own maps."""

import pytest
import timm
import torch
import transformers
from support import sharpen
from torch.testing import assert_close
from transformers_models import DINOV2, SWIN, build, save

from timm_rope_vit import convert, export

pytestmark = pytest.mark.filterwarnings("ignore:No preprocessor_config.json", "ignore:Only a backbone")


def assert_same_maps(ours, theirs):
    assert len(ours) == len(theirs)
    for own, expected in zip(ours, theirs, strict=True):
        assert_close(own, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("out_indices", [[1, 2], [1], [2]])
def test_a_swin_backbone_keeps_its_norms_and_its_shift_of_a_single_window(out_indices, saved, tmp_path):
    theirs = build("swin", "SwinBackbone", out_indices=out_indices)
    export(convert(save(theirs, tmp_path / "theirs") if saved else theirs), tmp_path / "ours")
    chosen = [index - 1 for index in out_indices]
    ours = timm.create_model(f"local-dir:{tmp_path}/ours", True, features_only=True, out_indices=chosen).eval()
    for shape in ((2, 3, 16, 16), (1, 3, 16, 48), (1, 3, 32, 32)):
        x = torch.randn(shape)
        assert_same_maps(ours(x), theirs(x).feature_maps)
        assert_same_maps(ours(x, torch.tensor([shape[2:]] * len(x))), theirs(x).feature_maps)
    assert_same_maps(torch.jit.script(ours)(x), theirs(x).feature_maps)


@pytest.mark.parametrize("options", [{}, {"apply_layernorm": False}, {"reshape_hidden_states": False}])
def test_a_dinov2_backbone_gives_its_maps(options):
    theirs, x = build("dinov2", "Dinov2Backbone", out_indices=[0, 1, 2], **options), torch.randn(2, 3, 16, 16)
    ours = convert(theirs).forward_intermediates(x, norm=theirs.config.apply_layernorm, intermediates_only=True)
    maps = [y if y.ndim == 4 else y[:, 1:].mT.unflatten(2, (4, 4)) for y in theirs(x).feature_maps[1:]]
    assert_same_maps(ours, maps)


def upernet():
    backbone = transformers.SwinConfig(**SWIN, out_indices=[1, 2])
    config = transformers.UperNetConfig(backbone_config=backbone, hidden_size=8, use_auxiliary_head=False)
    return transformers.UperNetForSemanticSegmentation(config), "backbone"


def mask2former():
    backbone = transformers.SwinConfig(**SWIN, out_indices=[1, 2])
    config = transformers.Mask2FormerConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1)
    return transformers.Mask2FormerForUniversalSegmentation(config), "model.pixel_level_module.encoder"


def depth_anything():
    backbone = transformers.Dinov2Config(**DINOV2, out_indices=[1, 2])
    sizes = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [4, 4], "reassemble_factors": [2, 1], "patch_size": 4}
    config = transformers.DepthAnythingConfig(backbone_config=backbone, **sizes)
    return transformers.DepthAnythingForDepthEstimation(config), "backbone"


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("make", [upernet, mask2former, depth_anything])
def test_the_backbone_comes_out_of_a_task_model(make, saved, tmp_path):
    (task, path), x = make(), torch.randn(1, 3, 16, 16)
    sharpen(task).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="leaves out"):
        ours = convert(tmp_path if saved else task)
    maps = ours.forward_intermediates(x, norm=True, intermediates_only=True)
    assert_same_maps(maps, task.get_submodule(path)(x).feature_maps)


def test_a_backbone_that_we_run_differently_is_refused():
    with pytest.raises(ValueError, match="attends to its padding"):
        convert(build("swin", "SwinBackbone", image_size=20))
    with pytest.raises(ValueError, match="the stem among out_features"):
        convert(build("swin", "SwinBackbone", out_indices=[0, 1]))


def test_timms_always_partition_comes_over():
    shape = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
    theirs = sharpen(timm.create_model("swin_tiny_patch4_window7_224", always_partition=True, **shape))
    x = torch.randn(2, 3, 16, 16)
    assert_close(convert(theirs)(x), theirs(x), rtol=0, atol=1e-4)
