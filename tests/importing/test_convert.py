import copy
import re
from collections import Counter

import pytest
import timm
import torch
from PIL import Image
from support import MEAN, ROOT, STD, gradients, sharpen, small
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from timm_rope_vit import convert, export
from timm_rope_vit.formats.notes import read_note, write_note
from timm_rope_vit.importing.verify import excess_error, precision_on

VIT = {"embed_dim": 48, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": (16, 24)}
SWIN = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "patch_size": 2, "window_size": 4, "img_size": 16}
SOURCES = [
    "vit_small_patch16_224",
    "deit_small_patch16_224",
    "deit3_small_patch16_224",
    "vit_small_patch14_dinov2",
    "vit_giant_patch14_reg4_dinov2",
    "vit_base_patch16_clip_quickgelu_224",
    "vit_base_patch16_siglip_224",
    "vit_base_patch16_siglip_gap_224",
    "vit_medium_patch16_reg4_gap_256",
    "beit_base_patch16_224",
    "swin_tiny_patch4_window7_224",
    "vit_small_patch16_rope_ape_224",
    "vit_small_patch16_rope_mixed_224",
    "vit_small_plus_patch16_dinov3_qkvb",
    "vit_small_patch16_dinov3",
    "eva02_base_patch14_224",
    "vit_medium_patch16_rope_reg1_gap_256",
]


def source(name="vit_small_patch16_224", **kwargs):
    return sharpen(timm.create_model(name, **(SWIN if "swin" in name else VIT) | {"num_classes": 5} | kwargs))


def images_for(model):
    return torch.randn(2, 3, *model.patch_embed.img_size)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("added", [{}, {"rope": "mixed", "rel_bias": "table"}])
def test_same_function_and_an_untouched_source(name, added, tmp_path):
    model = source(name)
    before, x = copy.deepcopy(model.state_dict()), images_for(model)
    converted = convert(model, **added)
    assert_close(converted(x), model(x), rtol=0, atol=2e-5)
    assert_close(converted.forward_features(x), model.forward_features(x), rtol=0, atol=5e-5)
    save_for_hf(converted, tmp_path, safe_serialization=True)
    assert torch.equal(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(x), converted(x))
    for tensor in converted.state_dict().values():
        tensor.zero_()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch16_dinov3", "eva02_base_patch14_224"])
def test_same_function_at_other_sizes_too(name):
    model, x = source(name, dynamic_img_size=True), torch.randn(1, 3, 36, 20)
    assert_close(convert(model)(x), model(x), rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", ["vit_small_patch16_224", "swin_tiny_patch4_window7_224"])
def test_added_encodings_start_at_zero_and_all_get_gradients(name):
    model = convert(source(name, global_pool="avg"), rope="mixed", abs_pos=True)
    freqs = [parameter for key, parameter in model.named_parameters() if key.endswith("freqs")]
    assert len(freqs) >= 2
    assert not any(parameter.any() for parameter in freqs)
    assert all(gradient.all() for gradient in gradients(model(images_for(model)), freqs))


def test_one_of_ours_takes_a_second_encoding():
    model = small("swin_rope_axial_tiny", rope_coords="rescaled")
    x = torch.randn(1, 3, 19, 26)
    assert_close(convert(model, rope="mixed", rel_bias="table")(x), model(x))


@pytest.mark.parametrize("request_", [{"rope": "axial"}, {"abs_pos": False}])
def test_an_inexact_request_must_be_explicit(request_):
    model = source()
    with pytest.raises(ValueError, match=r"exact=False.*fine-tune"):
        convert(model, **request_)
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        converted = convert(model, exact=False, **request_)
    assert torch.equal(converted.blocks[1].attn.qkv.weight, model.blocks[1].attn.qkv.weight)


def test_what_cannot_be_exact_is_refused_by_name():
    with pytest.raises(ValueError, match="attends to its padding"):
        convert(source("swin_tiny_patch4_window7_224", img_size=20))
    with pytest.raises(ValueError, match="distillation token"):
        convert(source("deit_tiny_distilled_patch16_224"))
    with pytest.raises(ValueError, match="Cannot convert a ResNet"):
        convert(timm.create_model("test_resnet"))
    hooked = source()
    hooked.blocks[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(ValueError, match="differs from the source"):
        convert(hooked)


def test_the_command_carries_preprocessing_labels_and_licence(cli, tmp_path):
    model = source("vit_base_patch16_clip_224", pretrained_cfg_overlay={"license": "cc-by-nc-4.0"})
    save_for_hf(model, tmp_path / "source", {"label_names": list("vwxyz")}, safe_serialization=True)
    assert cli("convert", tmp_path / "source", tmp_path / "out", "--rope", "mixed")[0] == 0
    converted, x = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval(), images_for(model)
    assert_close(converted(x), model(x), rtol=0, atol=2e-5)
    saved = timm.create_model(f"local-dir:{tmp_path / 'source'}")
    assert timm.data.resolve_model_data_config(converted) == timm.data.resolve_model_data_config(saved)
    assert converted.pretrained_cfg["label_names"] == list("vwxyz")
    assert "license: cc-by-nc-4.0" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("vit_small_patch16_224", {"drop_path_rate": 0.3, "drop_rate": 0.1, "pos_drop_rate": 0.2}),
        ("vit_small_patch16_rope_224", {"patch_drop_rate": 0.25, "attn_drop_rate": 0.1, "proj_drop_rate": 0.2}),
        ("beit_base_patch16_224", {"drop_path_rate": 0.2, "drop_rate": 0.4}),
        ("swin_tiny_patch4_window7_224", {"drop_path_rate": 0.0}),
        ("swin_tiny_patch4_window7_224", {"drop_path_rate": 0.3, "drop_rate": 0.2, "attn_drop_rate": 0.1}),
    ],
)
def test_dropout_and_drop_path_rates_are_kept(name, rates):
    once = convert(source(name, **rates))
    for model in (once, convert(once, rope="mixed")):
        kept = {key: rate for key, rate in model._model_args.items() if key.endswith("_rate") and rate}
        assert kept == pytest.approx({key: rate for key, rate in rates.items() if rate})
        assert model._model_args["drop_path_rate"] == pytest.approx(rates.get("drop_path_rate", 0))


def test_a_name_or_folder_is_loaded_with_its_weights(publish, tmp_path):
    model = sharpen(timm.create_model("test_vit"))
    publish(model.state_dict())
    save_for_hf(model, tmp_path, safe_serialization=True)
    x = images_for(model)
    for name in ("test_vit.r160_in1k", tmp_path, f"local-dir:{tmp_path}"):
        assert_close(convert(name, rope="mixed")(x), model(x), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_every_architecture_converts_or_names_what_we_lack():
    outcomes = Counter()
    modules = ["vision_transformer", "deit", "beit", "eva", "swin_transformer", "swin_transformer_v2"]
    for name in timm.list_models(module=[*modules, "vision_transformer_relpos", "vision_transformer_sam"]):
        with torch.device("meta"):
            model = timm.create_model(name)
        try:
            convert(model, rope="mixed")
            outcomes["converts"] += 1
        except ValueError as error:
            assert re.search("no option for|multiple of 4|Cannot convert a", str(error)), name
            outcomes[str(error)] += 1
    print(*outcomes.most_common(), sep="\n")
    if timm.__version__ == "1.0.32":
        assert f"{outcomes['converts']} of the {outcomes.total()}" in (ROOT / "docs/convert.md").read_text()


@pytest.mark.parametrize("name", ["vit_small_patch16_224", "swin_tiny_patch4_window7_224"])
def test_other_channels_keep_the_function_and_export(name, tmp_path, cli):
    model = source(name)
    bands = torch.randn(2, 5, *model.patch_embed.img_size)
    export(convert(model, in_chans=5), tmp_path / "five")
    five = timm.create_model(f"local-dir:{tmp_path / 'five'}", pretrained=True).eval()
    assert_close(five(bands), model(bands[:, :3]), rtol=0, atol=2e-5)
    assert gradients(five(bands), [five.patch_embed.proj.weight])[0].all()
    config = timm.data.resolve_model_data_config(five)
    assert (config["input_size"][0], list(config["mean"][:3]), len(config["std"])) == (
        5,
        list(model.pretrained_cfg["mean"]),
        5,
    )
    assert cli("convert", tmp_path / "five", tmp_path / "six", "--in-chans", 6)[0] == 0
    with pytest.raises(ValueError, match="drops the last of the source's 3 channels"):
        convert(model, in_chans=2)


def outputs_on(photo, model):
    """After the model's own preprocessing."""
    transform = timm.data.create_transform(**timm.data.resolve_input_data_config(model))
    return model(transform(photo.convert("L" if model.in_chans == 1 else "RGB"))[None])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_small_patch16_224", {}),
        ("swin_tiny_patch4_window7_224", {}),
        ("vit_base_patch16_clip_224", {}),  # its stem has no bias
        ("vit_base_patch16_clip_224", {"pos_embed": "none"}),
    ],
)
def test_one_channel_gives_the_sources_output_on_a_grey_photo(name, options, tmp_path):
    model = source(name, pretrained_cfg_overlay={"mean": MEAN, "std": STD}, **options)
    export(convert(model, in_chans=1), tmp_path)
    grey, photo = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(), Image.effect_noise((30, 20), 60)
    assert_close(outputs_on(photo, grey), outputs_on(photo, model), rtol=0, atol=2e-5)


@pytest.mark.parametrize("size", [(8, 12), (28, 24)])
@pytest.mark.parametrize(("old", "new"), [(None, "index"), ("index", "rescaled")])
def test_a_new_rule_is_exact_on_what_the_preprocessing_gives(old, new, size, tmp_path):
    model = small("vit_relbias_tiny", abs_pos=True, rope="axial", coords=old)
    export(model, tmp_path, data_config={"input_size": (3, *size)})
    converted, x = convert(tmp_path, coords=new), torch.randn(2, 3, *size)
    assert converted.pretrained_cfg["input_size"] == (3, *size)
    assert_close(converted(x), model(x))


def test_a_window_is_exact_if_it_covers_what_the_preprocessing_gives():
    model = small("vit_rope_axial_tiny")
    model.pretrained_cfg["input_size"], x = (3, 8, 8), torch.randn(1, 3, 8, 8)
    assert_close(convert(model, window_size=2)(x), model(x))
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    with pytest.raises(ValueError, match=r"grid of \(8, 8\) patches, window_size=4 changes"):
        convert(model, window_size=4)


def test_under_naflex_no_other_rule_or_small_window_is_exact(tmp_path):
    export(small("vit_rope_axial_tiny", abs_pos=True), tmp_path, data_config={"max_seq_len": 16})
    for request in ({"coords": "index"}, {"coords": "rescaled"}, {"window_size": 4}):
        with pytest.raises(ValueError, match="exact=False"):
            convert(tmp_path, **request)


def test_tf32s_rounding_passes_the_check_on_a_gpu_and_a_wrong_copy_does_not():
    model, x = source(), torch.randn(1, 3, 16, 24)
    expected = model(x)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):  # TF32 drops the last 13 bits of what it multiplies
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].view(torch.int32) & -(2**13)).view(x.dtype))
    on_cpu, on_gpu = (precision_on(torch.device(name), torch.float32) for name in ("cpu", "cuda"))
    assert excess_error(expected, model(x), on_cpu)
    assert not excess_error(expected, model(x), on_gpu)
    assert excess_error(expected, 1.05 * expected, on_gpu)


def test_the_command_says_what_the_model_is_and_finds_the_licence_in_the_card(cli, tmp_path):
    save_for_hf(source(pretrained_cfg_overlay={"license": None}), tmp_path / "source", safe_serialization=True)
    (tmp_path / "source/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    printed = cli("convert", tmp_path / "source", tmp_path / "out")[1]
    assert "out, a ViT of width 48 with an absolute embedding. " in printed
    assert "license: apache-2.0" in (tmp_path / "out/README.md").read_text()


def test_a_model_from_one_of_timms_repositories_has_the_licence_that_its_config_lacks():
    model = source()
    model.pretrained_cfg.update(license=None, hf_hub_id="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    assert convert(model).pretrained_cfg["license"] == "apache-2.0"


def test_the_white_level_outlasts_converting_and_stock_timm(tmp_path):
    model = small("vit_rope_axial_tiny")
    write_note(model.pretrained_cfg, "white_level", 4095)
    export(convert(model, rope="mixed", in_chans=1), tmp_path, format="timm")
    assert read_note(convert(tmp_path).pretrained_cfg, "white_level") == "4095"
