"""transformers' files and live models, with transformers as the oracle."""

import copy
import json
import re

import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support import SMALL_SWIN, from_state
from torch.testing import assert_close
from transformers_models import CASES, LABELS, build, input_size, save

from timm_rope_vit import convert
from timm_rope_vit.hub.outputs import task_of
from timm_rope_vit.importing.sources import load_model
from timm_rope_vit.importing.timm_parts import drop_rates

without_processor = pytest.mark.filterwarnings("ignore:No preprocessor_config.json")


def assert_same_function(ours, theirs, size=None):
    x, name = torch.randn(2, *(size or input_size(theirs))), type(theirs).__name__
    if name.endswith("Classification"):
        pairs = [(ours(x), theirs(x).logits)]
    elif name in ("CLIPModel", "SiglipModel"):
        pairs = [(ours(x), theirs.get_image_features(x).pooler_output)]
    else:
        outputs = theirs(x)
        pairs = [(ours.forward_features(x).flatten(1, -2), outputs.last_hidden_state)]
        pairs += [(ours(x), outputs[key]) for key in ("pooler_output", "image_embeds") if key in outputs]
    assert_close(*zip(*pairs, strict=True), rtol=0, atol=5e-5)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@without_processor
@pytest.mark.parametrize("case", CASES)
def test_files_and_live_models_keep_their_function(case, tmp_path):
    theirs = build(case)
    assert_same_function(load_model(str(save(theirs, tmp_path))), theirs)
    assert_same_function(convert(theirs, rope="mixed", rel_bias=None if "swinv2" in case else "table"), theirs)


@without_processor
@pytest.mark.parametrize("case", ["dinov2", "dinov2-registers", "dinov3"])
def test_the_dinos_keep_it_at_other_sizes(case):
    theirs = build(case)
    for size in ((3, 12, 12), (3, 36, 8)):
        assert_same_function(convert(theirs), theirs, size)


def test_a_config_may_leave_out_its_defaults(tmp_path):
    for case in ("vit", "beit", "dinov2", "dinov2-registers", "dinov3", "swin", "clip-bare", "siglip-bare"):
        defaults = type(build(case).config)()
        theirs = build(case, layer_norm_eps=defaults.layer_norm_eps, hidden_act=defaults.hidden_act)
        whole = load_model(str(folder := save(theirs, tmp_path / case)))
        config, unsaid = json.loads((folder / "config.json").read_text()), defaults.to_dict() | {"model_type": None}
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != unsaid.get(k)}))
        assert load_model(str(folder))._model_args == whole._model_args


def test_shards_pickles_and_half_precision_load(tmp_path):
    theirs = build("swin").bfloat16().float()
    sharded = save(theirs, tmp_path / "sharded", max_shard_size="10KB")
    pickled = save(theirs, tmp_path / "pickled")
    state = {key: tensor.bfloat16() for key, tensor in load_file(pickled / "model.safetensors").items()}
    torch.save(state, pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    for folder in (sharded, pickled):
        assert_same_function(convert(folder), theirs)
    next(sharded.glob("model-00002-*")).unlink()
    with pytest.raises(FileNotFoundError, match="lacks the shard model-00002"):
        convert(sharded)


def test_labels_task_preprocessing_licence_and_rates_come_along(tmp_path, cli):
    settings = {"problem_type": "multi_label_classification", "drop_path_rate": 0.0, "hidden_dropout_prob": 0.2}
    processor = transformers.ViTImageProcessor(size=16, image_mean=[0.1, 0.2, 0.3], resample=3)
    folder = save(theirs := build("swin", **settings), tmp_path / "source", processor)
    (folder / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: cc-by-nc-4.0\r\n---\r\n# Mine\r\n")
    assert cli("convert", folder, tmp_path / "out", "--rope", "mixed")[::2] == (0, "")
    saved = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    for model in (saved, convert(transformers.AutoModelForImageClassification.from_pretrained(folder))):
        cfg = model.pretrained_cfg
        assert (cfg["label_names"], cfg["license"], task_of(model)) == (LABELS, "cc-by-nc-4.0", "multilabel")
        assert (list(cfg["mean"]), cfg["interpolation"], cfg["crop_mode"]) == ([0.1, 0.2, 0.3], "bicubic", "squash")
        assert drop_rates(model) == {"drop_rate": 0, "proj_drop_rate": 0.2, "attn_drop_rate": 0, "drop_path_rate": 0}
        assert_same_function(model, theirs)


def test_a_processor_of_another_size_than_the_model_survives_a_save(tmp_path, cli):
    processor = transformers.ViTImageProcessor(size=14)
    folder = save(theirs := build("dinov2"), tmp_path / "source", processor)
    assert cli("convert", folder, tmp_path / "out")[::2] == (0, "")
    saved = load_model(str(tmp_path / "out"))
    assert timm.data.resolve_model_data_config(saved)["input_size"] == (3, 14, 14)
    assert_same_function(saved, theirs, (3, 14, 14))
    folder, x = save(theirs := build("vit"), tmp_path / "vit", processor), torch.randn(1, 3, 14, 14)
    assert_close(convert(folder)(x), theirs(x, interpolate_pos_encoding=True).logits, rtol=0, atol=5e-5)


@pytest.mark.parametrize("coords", [None, "index"])
@pytest.mark.parametrize("side", [12, 24])
@pytest.mark.parametrize("case", ["vit", "dinov2", "beit", "clip", "siglip"])
def test_the_copy_is_exact_at_the_processors_size(case, side, coords, tmp_path):
    folder, x = (
        save(theirs := build(case), tmp_path, transformers.ViTImageProcessor(size=side)),
        torch.randn(1, 3, side, side),
    )
    expected = theirs(x, interpolate_pos_encoding=True).logits
    for source in (folder, type(theirs).from_pretrained(folder)):
        assert_close(convert(source, coords=coords)(x), expected, rtol=0, atol=5e-5)


def test_predict_sweep_and_attention_take_a_transformers_folder(tmp_path, cli):
    folder, image = save(build("vit"), tmp_path / "model"), Image.effect_noise((16, 16), 60).convert("RGB")
    answers = transformers.pipeline("image-classification", model=str(folder), device="cpu")(image)
    (photo := tmp_path / "data" / answers[0]["label"] / "photo.png").parent.mkdir(parents=True)
    image.save(photo)
    (entry,) = json.loads(cli("predict", folder, photo, "--json")[1])
    expected = {answer["label"]: answer["score"] for answer in answers}
    assert {row["label"]: row["probability"] for row in entry["classes"]} == pytest.approx(expected, abs=1e-5)
    assert "100.0" in cli("sweep", folder, "--data", tmp_path / "data", "--sizes", 16, "--out", tmp_path / "sweep")[1]
    assert cli("attention", folder, photo, "--out", tmp_path / "maps.png")[0] == 0
    assert (tmp_path / "maps.png").is_file()


def test_a_tag_on_a_transformers_repository_adapts_as_any_other(publish, tmp_path):
    theirs, grey = build("swin", mlp_ratio=4.0, qkv_bias=True, hidden_act="gelu"), torch.randn(1, 1, 32, 48)
    publish(state := load_file(save(theirs, tmp_path) / "model.safetensors"))
    arguments = SMALL_SWIN | {"in_chans": 1, "img_size": (32, 48), "pretrained": True}
    model = timm.create_model("swin_relbias_tiny.ms_hf_in1k", num_classes=7, **arguments).eval()
    expected = theirs.swin(grey.expand(-1, 3, -1, -1)).last_hidden_state
    assert model(grey).shape == (1, 7)
    assert_close(model.forward_features(grey).flatten(1, 2), expected, rtol=0, atol=1e-4)
    maps = timm.create_model("swin_relbias_tiny.ms_hf_in1k", features_only=True, **arguments).eval()(grey)
    assert_close(model.norm(maps[-1]).flatten(1, 2), expected, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match=r"does not record its norm_eps or act_layer.*give its folder"):
        from_state("swin_relbias_tiny", state)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("vit", {"hidden_act": "laplace"}, "hidden_act='laplace'"),
        ("vit", {"head_dim": 8}, "head_dim=8"),
        ("vit", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("clip", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("vit", {"model_type": "resnet"}, "model_type 'resnet'. These can be read: beit, clip"),
        ("vit", {"id2label": {"0": "a"}}, "id2label"),
        ("vit", {"num_hidden_layers": 3}, r"lacks blocks"),
        ("swin", {"layer_norm_eps": 0.01}, "layer_norm_eps=0.01"),
        ("beit", {"image_size": [16, 24]}, "non-square image_size"),
        ("dinov3-gated", {"hidden_act": "gelu"}, "use_gated_mlp"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(case, changes, message, tmp_path):
    edit(save(build(case), tmp_path) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load_model(str(tmp_path))


@without_processor
def test_pretrainings_heads_are_left_out_and_a_second_classifier_is_refused():
    theirs = build("vit", "ViTModel")
    model, x = convert(theirs), torch.randn(1, 3, 16, 16)
    assert_close(model(x), theirs(x).last_hidden_state[:, 0], rtol=0, atol=5e-5)
    assert convert(build("beit-shared", "BeitForMaskedImageModeling")).num_classes == 0
    with pytest.raises(ValueError, match="distillation head"):
        convert(build("deit", "DeiTForImageClassificationWithTeacher"))


@pytest.mark.parametrize(("size", "reason"), [(20, "attends to its padding"), ([16, 32], "does not shift")])
def test_a_swin_that_we_run_differently_says_so(size, reason, tmp_path):
    folder = save(build("swin", image_size=size), tmp_path)
    with pytest.raises(ValueError, match=f"{reason}.*exact=False"):
        convert(folder)
    with pytest.warns(UserWarning, match=reason):
        load_model(str(folder))


def test_a_live_model_is_checked_and_says_what_it_lacks():
    theirs = build("vit")
    with pytest.warns(UserWarning, match="No preprocessor_config.json came with this model"):
        assert convert(theirs.train()).training
    theirs.vit.layernorm.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="differs from the source"):
        convert(theirs)


def test_damaged_folders_name_the_file(tmp_path):
    folder = save(build("vit"), tmp_path)
    state = load_file(folder / "model.safetensors")
    save_file({key: tensor.clone() for key, tensor in state.items() if ".key." not in key}, tmp_path / "lacking")
    (tmp_path / "lacking").replace(folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks blocks\.0\.attn\.k_proj\.weight"):
        convert(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors nor"):
        convert(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json of .* is damaged"):
        convert(folder)


@pytest.mark.parametrize("case", ["dinov2", "beit-both-tables"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_variant_equals_its_source_in_float32(tmp_path, case, dtype):
    theirs = build(case).to(dtype)
    save(theirs, tmp_path, variant="fp16" if dtype == torch.float16 else "bf16")
    assert_same_function(convert(tmp_path), theirs.float())


def test_an_adapter_is_refused_with_a_recipe_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = build("vit")
    save(base, tmp_path / "both")
    tuned = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(target_modules=["dense", "fc1"], init_lora_weights=False)
    )
    for folder in ("alone", "both"):
        tuned.save_pretrained(folder)
        with pytest.raises(ValueError, match="PEFT adapter") as refusal:
            convert(folder)
    with pytest.raises(ValueError, match="merge_and_unload"):
        convert(tuned)
    exec(re.search(r"run (peft.*\)),", str(refusal.value))[1], {"peft": peft, "base": base, "NEW_FOLDER": "merged"})
    transformers.ViTImageProcessor(size=16).save_pretrained("merged")
    x = torch.randn(1, 3, 16, 16)
    assert_close(convert("merged")(x), tuned(x).logits, rtol=0, atol=5e-5)


@pytest.mark.parametrize("case", ["vit", "beit-shared", "swin"])
@pytest.mark.parametrize("change", ["depth", "size", "heads"])
def test_a_strangers_config_is_refused_before_anything_is_built(tmp_path, case, change):
    changes = {
        "depth": {"num_hidden_layers": 10**9, "depths": [10**9, 2]},
        "size": {"image_size": 10**6},
        "heads": {"num_attention_heads": 0, "num_heads": [0, 0]},
    }
    edit(save(build(case), tmp_path) / "config.json", **changes[change])
    with pytest.raises(ValueError, match=change):
        convert(tmp_path)
