"""segmentation_models_pytorch, transformers and peft, each the real library."""

import peft
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from support import SWINS, TINY, among, image_folder, save_run, small
from torch.testing import assert_close

from timm_rope_vit import export

ENCODERS = among([*TINY, "vit_rope_axial_small"], quick=["swin_rope_mixed_tiny"], ci=["vit_rope_axial_small"])


@pytest.mark.parametrize("name", ENCODERS)
def test_a_segmentation_model_trains_on_non_square_images(name):
    architecture = smp.Unet if name in SWINS else smp.DPT
    model = architecture(encoder_name=f"tu-{name}", encoder_weights=None, classes=1)
    images = torch.randn(2, 3, 64, 96)
    masks = (torch.arange(96) < 30).float().expand(2, 1, 64, 96)
    position = [parameter for key, parameter in model.named_parameters() if key.endswith(("freqs", "table"))]
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-4), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.binary_cross_entropy_with_logits(model(images), masks))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert bool(position) != ("axial" in name)
    assert all(parameter.grad.any() for parameter in position)


@pytest.mark.parametrize("name", TINY)
def test_transformers_gives_the_same_logits_and_labels(name, tmp_path, cli):
    model, data = small(name, num_classes=3), image_folder(tmp_path / "data", ["ä", "b c", "d"])
    cli("export", save_run(tmp_path / "run.pth.tar", model, name, data), tmp_path / "out")
    x = torch.randn(2, 3, 20, 28)
    wrapped = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert_close(wrapped(x).logits, model(x))

    exported, image = timm.create_model(f"local-dir:{tmp_path / 'out'}"), Image.open(data / "train/d/0.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    scores = model(transform(image)[None])[0].softmax(0).tolist()
    answers = transformers.pipeline("image-classification", model=str(tmp_path / "out"), device="cpu")(image)
    expected = dict(zip(exported.pretrained_cfg["label_names"], scores, strict=True))
    assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(expected, abs=1e-5)


def test_transformers_pipeline_takes_a_one_channel_folder(tmp_path):
    model, photo = small("vit_rope_mixed_tiny", in_chans=1), Image.fromarray(load_sample_image("flower.jpg"))
    export(model, tmp_path, labels=list("abcde"))
    transform = timm.data.create_transform(**timm.data.resolve_input_data_config(model))
    expected = dict(zip("abcde", model(transform(photo.convert("L"))[None])[0].softmax(0).tolist(), strict=True))
    answers = transformers.pipeline("image-classification", model=str(tmp_path), device="cpu")(photo)
    assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(expected, abs=5e-3)


def test_the_commands_say_what_a_segmentation_models_folder_is(tmp_path, cli):
    smp.Unet("tu-test_resnet", encoder_weights=None).save_pretrained(tmp_path)
    for command, argument in (("push", "me/unet"), ("predict", "photo.jpg")):
        code, _, error = cli(command, tmp_path, argument)
        assert code == 1 and "is a network of segmentation_models_pytorch" in error


@pytest.mark.parametrize("name", TINY)
def test_lora_on_qkv_and_the_stem_trains_and_merges(name):
    model, x, target = small(name), torch.randn(4, 3, 16, 20), torch.arange(4)
    before = torch.nn.functional.cross_entropy(model(x), target)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["qkv", "proj"]))
    optimizer = torch.optim.Adam([parameter for parameter in tuned.parameters() if parameter.requires_grad], 1e-2)
    for _ in range(5):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(tuned(x), target).backward()
        optimizer.step()
    logits = tuned(x)
    assert torch.nn.functional.cross_entropy(logits, target) < 0.9 * before
    assert_close(tuned.merge_and_unload()(x), logits, rtol=1e-4, atol=1e-4)


@pytest.mark.ci
@pytest.mark.parametrize("architecture", [smp.Unet, smp.FPN, smp.UPerNet, smp.Segformer])
def test_a_pyramid_serves_any_decoder_and_every_parameter_trains(architecture):
    model = architecture("tu-vit_pyramid_dinov2_small", encoder_weights=None, classes=3)
    logits = model(torch.randn(2, 3, 64, 96))
    assert logits.shape == (2, 3, 64, 96)
    logits.square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.encoder.parameters())


@pytest.mark.ci
@pytest.mark.parametrize("decoder", ["DeepLabV3Plus", "DeepLabV3", "PAN"])
def test_decoders_that_ask_for_an_output_stride_take_a_pyramid(decoder, tmp_path):
    export(small("vit_rope_axial_tiny", pyramid=True), tmp_path / "m")
    network = getattr(smp, decoder)(f"tu-local-dir:{tmp_path}/m", encoder_weights=True, classes=3).eval()
    assert network(torch.randn(1, 3, 128, 160)).shape == (1, 3, 128, 160)


@pytest.mark.ci
def test_mask2former_trains_on_a_swin_from_a_folder(tmp_path):
    stages = {"patch_size": 4, "depths": [1] * 4, "num_heads": [2] * 4}
    swin, x = small("swin_rope_mixed_tiny", pyramid=True, **stages), torch.randn(1, 3, 64, 96)
    export(swin, tmp_path / "m")
    backbone = transformers.TimmBackbone.from_pretrained(f"local-dir:{tmp_path}/m", out_indices=[0, 1, 2, 3])
    assert_close(list(backbone.eval()(x).feature_maps), swin.forward_intermediates(x, intermediates_only=True))
    config = transformers.Mask2FormerConfig(backbone_config=backbone.config, encoder_layers=1, decoder_layers=2)
    network = transformers.Mask2FormerForUniversalSegmentation(config)
    network.model.pixel_level_module.encoder = backbone
    masks = [(torch.rand(2, 64, 96) > 0.5).float()]
    network.train()(x, mask_labels=masks, class_labels=[torch.tensor([0, 1])]).loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for name, parameter in backbone.named_parameters() if "freqs" in name)
