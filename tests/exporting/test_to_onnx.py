import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnxconverter_common.float16 import convert_float_to_float16
from onnxruntime.quantization.shape_inference import quant_pre_process
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from support import ROOT, among, contents, photos, preprocess, small
from torch.testing import assert_close

import timm_rope_vit
from timm_rope_vit.exporting.to_onnx import _config
from timm_rope_vit.formats.notes import write_note
from timm_rope_vit.hub.inputs import record_training
from timm_rope_vit.hub.usage import onnx_usage
from timm_rope_vit.inference.transforms import eval_transform
from timm_rope_vit.tasks import card_of

DESIGNS = {
    "axial": ("vit_rope_axial_tiny", {"depth": 3, "global_pool": "lse", "lse_scale": 2}),
    "windows": ("vit_relbias_tiny", {"window_size": 4, "coords": "index", "num_classes": 0}),
    "segmenter": ("vit_relbias_tiny", {"window_size": 4, "pixel_head_chans": 4, "pixel_head_scales": [0.5, 1]}),
    "dinov2": ("vit_rope_mixed_tiny", {"window_size": 5, "abs_pos": True, "reg_tokens": 2}),
    "swin": ("swin_rope_mixed_tiny", {}),
    "swinv2": ("swinv2_relbias_tiny", {}),
    "sam": ("vit_relbias_sam_base", {"window_size": 3, "global_attn_indexes": [1], "neck_chans": 8, "num_classes": 0}),
}


@pytest.mark.filterwarnings("ignore:the float32 number")
@pytest.mark.parametrize("design", among(DESIGNS, quick=["axial"], ci=["windows"]))
def test_one_file_holds_everything_and_takes_any_shape(design, tmp_path, cli):
    name, options = DESIGNS[design]
    model, out = small(name, **options), tmp_path / "m"
    labels = ["a", '"b"', "ç", "d", "e"] if model.num_classes else None
    timm_rope_vit.export(model, out, format="onnx", labels=labels, license="mit")
    assert sorted(contents(out)) == ["README.md", "config.json", "model.onnx"]
    assert str(ROOT).encode() not in (out / "model.onnx").read_bytes()
    assert "license: mit" in (out / "README.md").read_text()

    session = onnxruntime.InferenceSession(out / "model.onnx")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("images", ["batch", 3, "height", "width"])]
    assert [y.name for y in session.get_outputs()] == ["logits" if labels else "embeddings"]
    config = json.loads(session.get_modelmeta().custom_metadata_map["config"])
    assert config == json.loads((out / "config.json").read_text()) and config.get("label_names") == labels
    for shape in ((1, 3, 3, 5), (3, 3, 50, 21), (2, 3, 70, 90)):
        x = torch.randn(shape)
        assert_close(torch.from_numpy(session.run(None, {"images": x.numpy()})[0]), model(x), rtol=0, atol=1e-3)
    halved = convert_float_to_float16(onnx.load(out / "model.onnx"), keep_io_types=True)
    (outputs,) = onnxruntime.InferenceSession(halved.SerializeToString()).run(None, {"images": x.numpy()})
    assert_close(torch.from_numpy(outputs), model(x), rtol=0, atol=0.03)
    if design in ("axial", "windows"):
        quant_pre_process(out / "model.onnx", tmp_path / "ready.onnx")
    assert "is an ONNX export" in cli("convert", out, tmp_path / "back")[2]


@pytest.mark.ci
def test_an_int8_copy_is_small_states_its_agreement_and_is_refused_if_that_is_poor(tmp_path, monkeypatch):
    model = timm.create_model("vit_rope_axial_tiny", depth=2, img_size=64, num_classes=3, init_values=0).eval()
    images = photos(tmp_path / "photos", "plain")
    with pytest.raises(ValueError, match="on `images`"):
        timm_rope_vit.export(model, tmp_path / "m", format="onnx-int8")
    timm_rope_vit.export(model, tmp_path / "m", format="onnx-int8", images=images)
    assert (tmp_path / "m/model.onnx").stat().st_size < 0.4 * 4 * sum(own.numel() for own in model.parameters())
    assert "On 18 images, 100.0% of its answers are the float model's" in (tmp_path / "m/README.md").read_text()
    x = torch.randn(1, 3, 48, 80)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m/model.onnx").run(None, {"images": x.numpy()})
    assert_close(torch.from_numpy(logits), model(x), rtol=0, atol=0.05)
    monkeypatch.setattr("timm_rope_vit.exporting.int8._MAX_SHIFT", 1e-6)
    with pytest.raises(ValueError, match="differs too much"):
        timm_rope_vit.export(model, tmp_path / "n", format="onnx-int8", images=images)
    assert not (tmp_path / "n").exists()


@pytest.mark.ci
def test_a_layer_with_a_huge_input_stays_in_float(tmp_path):
    model = timm.create_model("vit_rope_axial_tiny", depth=1, img_size=64, num_classes=0, init_values=0).eval()
    with torch.no_grad():
        model.blocks[0].mlp.fc1.bias[0] = 1000
        model.blocks[0].mlp.fc2.weight[:, 0] = 0
    timm_rope_vit.export(model, tmp_path / "m", format="onnx-int8", images=photos(tmp_path / "photos", "plain"))
    assert "most of its linear layers are in int8" in (tmp_path / "m/README.md").read_text()
    x = torch.randn(1, 3, 48, 80)
    (features,) = onnxruntime.InferenceSession(tmp_path / "m/model.onnx").run(None, {"images": x.numpy()})
    assert torch.cosine_similarity(torch.from_numpy(features), model(x)) > 0.99


@pytest.mark.ci
def test_weights_past_the_limit_go_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.exporting.to_onnx._MAX_INLINE_BYTES", 1000)
    timm_rope_vit.export(small("vit_rope_axial_tiny", depth=1), tmp_path / "m", format="onnx")
    assert (tmp_path / "m/model.onnx.data").stat().st_size > 1000
    onnx.checker.check_model(tmp_path / "m/model.onnx")


@pytest.mark.ci
def test_a_graph_that_differs_at_another_size_is_not_written(tmp_path):
    model = small("vit_rope_axial_tiny", depth=1)
    model.norm.register_forward_hook(lambda _, x, y: y if torch.compiler.is_exporting() or y.shape[1] == 17 else -y)
    with pytest.raises(RuntimeError, match="onnxruntime differs"):
        timm_rope_vit.export(model, tmp_path / "m", format="onnx")
    assert not list(tmp_path.iterdir())


def test_the_config_has_the_white_level_only_if_the_model_does():
    model = small("vit_rope_axial_tiny")
    assert "white_level" not in _config(model, card_of(model))
    write_note(model.pretrained_cfg, "white_level", 4095)
    assert _config(model, card_of(model))["white_level"] == 4095


def test_a_missing_package_is_named_before_any_work(tmp_path, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "timm_rope_vit.exporting.to_onnx")
    code, _, error = cli("convert", "no-such-model", tmp_path / "m", "--format", "onnx")
    assert code == 1 and 'pip install ".[onnx]"' in error


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    "data_config",
    [
        {"input_size": size, "crop_mode": mode, "crop_pct": crop, "interpolation": interpolation}
        for size, crop, interpolation in (((32, 32), 0.875, "bicubic"), ((24, 40), 1.0, "bilinear"))
        for mode in ("center", "squash", "border")
    ]
    + [{"max_seq_len": 50}],
    ids=str,
)
def test_the_cards_code_prepares_a_photo_as_predict_does(data_config, channels, tmp_path, monkeypatch):
    model = small("vit_rope_axial_tiny", in_chans=channels)
    sized = {"input_size": (channels, *data_config["input_size"])} if "input_size" in data_config else {}
    record_training(model, "classification", data_config | sized | {"white_level": 65535})
    code = onnx_usage(model, card_of(model), config := _config(model, card_of(model)), "").code
    code = re.sub(r"^(session|config|\(outputs,\)) = .*|^print.*", "", code, flags=re.MULTILINE)

    photo, exif = Image.fromarray(load_sample_image("flower.jpg")[::3, ::3]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    clear = Image.merge("RGBA", (*photo.split(), photo.convert("L")))
    deep = Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257)
    monkeypatch.chdir(tmp_path)
    for image, options in ((photo, {}), (photo, {"exif": exif}), (clear, {}), (deep, {})):
        image.save("photo.jpg", "PNG", **options)
        exec(code, names := {"config": config})
        pixels = torch.from_numpy(names["pixels"]).movedim(2, 0).float()
        assert_close(pixels, preprocess(model, "photo.jpg", eval_transform(model)), rtol=0, atol=1e-4)
