import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import ModelCard
from painted import COLOURS, SAVERS, as_scribbles, paint, scene
from PIL import Image
from sklearn.metrics import jaccard_score
from support import COMMAND, among, python, run, small
from torch.testing import assert_close

from timm_rope_vit import export
from timm_rope_vit.cli import main
from timm_rope_vit.data.dataset import open_prepared
from timm_rope_vit.data.masks.values import UNPAINTED
from timm_rope_vit.inference.running import Hardware, Runner
from timm_rope_vit.tasks.segmentation import fitting
from timm_rope_vit.tasks.segmentation.painted_cells import PaintedCells
from timm_rope_vit.tasks.segmentation.scales import choose_scales

NAMES = ["grass", "<b>disc</b>", "bar"]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    export(small("vit_relbias_tiny", window_size=4), root / "base", license="mit")
    paint(root / "set/train", range(4), SAVERS["palette"])
    paint(root / "set/test", range(4, 7), SAVERS["palette"])
    (root / "names.csv").write_text("".join(f"{name},{value}\n" for value, name in enumerate(NAMES)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert main(["prepare", "set", "data", "--masks", "set", "--labels", "names.csv"]) == 0
        assert main(["fit", "data", "model", "--model", "base", "--precision", "float32"]) == 0
    return root


@pytest.fixture(autouse=True)
def _beside_a_fitted_model(_in_a_new_folder, fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "work"))


def figures(cli, *arguments):
    code, _, err = cli("evaluate", "model", *arguments, "--json", "scores.json", "--overwrite")
    assert code == 0, err
    return json.loads(Path("scores.json").read_text())


def test_the_card_and_evaluate_give_the_score_of_the_masks_that_predict_writes(cli):
    assert cli("predict", "model", "set/test/images", "--out", "out")[0] == 0
    painted, guessed = (
        [np.array(Image.open(f"{folder}/{n}.png")) for n in "456"] for folder in ("set/test/masks", "out")
    )
    expected = 100 * jaccard_score(np.ravel(painted), np.ravel(guessed), average="macro")
    assert expected > 90
    assert figures(cli, "data")["miou"] == figures(cli, "set", "--masks", "set")["miou"] == pytest.approx(expected)
    card = ModelCard.load("model/README.md").data
    assert (card.eval_results[0].metric_value, card.pipeline_tag) == (round(expected, 3), "image-segmentation")


def test_only_the_head_is_fitted():
    model, base = (timm.create_model(f"local-dir:{name}", pretrained=True) for name in ("model", "base"))
    assert_close(model.blocks.state_dict(), base.blocks.state_dict(), rtol=0, atol=0)
    assert model.pretrained_cfg["label_names"] == NAMES
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("kind", among(["rgb", "grey", "16 bits", "scribbles"], quick=["scribbles"]))
def test_one_painted_image_gives_masks_in_its_own_paints(cli, kind):
    paint(Path("one"), [0], SAVERS.get(kind, as_scribbles), size=(110, 64))
    paint(Path("new"), [1], SAVERS.get(kind, SAVERS["rgb"]), size=(83, 131))
    cli("prepare", "one/images", "one-data", "--masks", "one/masks")
    assert "No score is stated" in cli("fit", "one-data", "one-model", "--model", "model")[1]
    assert "trained on all of these" in cli("evaluate", "one-model", "one-data")[2]
    cli("predict", "one-model", "new/images", "--out", "out")
    ours, theirs = Image.open("out/1.png"), Image.open("new/masks/1.png")
    assert (ours.mode, ours.size) == (theirs.mode, theirs.size)
    assert np.equal(ours, theirs).mean() > 0.97


def test_masks_in_other_paints_are_matched_by_name_and_strangers_are_refused(cli):
    paint(Path("other"), range(4, 7), lambda classes, stem: SAVERS["index"](9 - classes, stem))
    Path("other.csv").write_text("".join(f"{name},{9 - value}\n" for value, name in enumerate(NAMES)))
    other = "other/images", "--masks", "other/masks"
    assert figures(cli, *other, "--labels", "other.csv")["miou"] == figures(cli, "data")["miou"]
    cli("prepare", other[0], "other-data", *other[1:], "--labels", "other.csv")
    assert figures(cli, "other-data/train")["miou"] == figures(cli, "data")["miou"]
    assert "none of the model's values" in cli("evaluate", "model", *other)[2]


def test_unpainted_pixels_and_seen_images_do_not_count(cli):
    truth = paint(Path("some"), range(2, 6), as_scribbles)
    scores = figures(cli, "some/images", "--masks", "some/masks", "--ignore", "black")
    assert (scores["images"], scores["seen_images"]) == (2, 2)
    assert sum(own["pixels"] for own in scores["classes"]) == sum((truth[name][::6] > 0).sum() for name in "45")


def test_masks_of_one_class_give_no_score(cli):
    paint(Path("bare"), range(7, 9), lambda classes, stem: SAVERS["palette"](0 * classes, stem))
    assert "hold only grass" in cli("evaluate", "model", "bare/images", "--masks", "bare/masks")[2]


def test_few_masks_are_all_used_and_scored_by_heads_that_did_not_see_them(cli, monkeypatch):
    trained, train = [], fitting._train

    def briefly(model, cells, images, steps, *others):
        trained.append(set(images))
        train(model, cells, images, 12, *others)

    monkeypatch.setattr(fitting, "_train", briefly)
    cli("prepare", "set/train/images", "few", "--masks", "set/train/masks")
    out = cli("fit", "few", "model", "--model", "base", "--scales", 1, "--overwrite")[1]
    assert ("on 4 painted images" in out, "scales 1." in out, "cross-validation" in out) == (True, True, True)
    assert (trained[-1], sorted(i for own in trained[:3] for i in trained[-1] - own)) == ({0, 1, 2, 3}, [0, 1, 2, 3])
    monkeypatch.delattr("timm_rope_vit.tasks.segmentation.scoring.segment")  # the final model has seen them all
    assert f"mIoU of {figures(cli, 'few')['miou']:.2f}" in out


@pytest.mark.parametrize(
    ("side", "stripe", "painted", "scales"),
    [(256, 9, 1, [1, 2]), (2000, 9, 1, [0.5, 1]), (4000, 1900, 1, [0.0625, 0.125]), (4000, 1900, 0.1, [0.5, 1])],
)
def test_the_scales_follow_the_shapes_and_the_cost(side, stripe, painted, scales):
    mask = (np.arange(side) // stripe % 2).astype(np.uint8)[None].repeat(side, axis=0)
    mask[int(painted * side) :] = UNPAINTED
    assert choose_scales([mask], 14) == scales


@pytest.mark.parametrize("format", ["timm-rope-vit", pytest.param("onnx", marks=pytest.mark.slow)])
def test_the_cards_code_paints_a_photo_as_predict_does(cli, monkeypatch, format):
    assert cli("convert", "model", "shared", "--format", format)[0] == 0
    card = Path("shared/README.md").read_text()
    monkeypatch.chdir("shared" if format == "onnx" else ".")
    scene(9, (93, 57))[0].save("photo.jpg")
    exec("\n".join(re.findall(r"```python\n(.*?)```", card, re.DOTALL)), {})
    cli("predict", "../model" if format == "onnx" else "model", "photo.jpg", "--out", "out")
    np.testing.assert_equal(
        *(np.array(Image.open(file).convert("RGB")) for file in ("photo_mask.png", "out/photo.png"))
    )
    assert f"{NAMES[1]}, painted as #c81e28" in card


@pytest.mark.slow
def test_a_pushed_segmenter_paints_in_its_colours_elsewhere(env):
    run(COMMAND, "push", "model", "me/shapes", env=env)
    python("from timm_rope_vit.cli import main; main('predict me/shapes set/test/images --out out'.split())", env=env)
    assert np.equal(Image.open("out/4.png").convert("RGB"), COLOURS[scene(4)[1]]).mean() > 0.97


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("convert model out --format timm", "labels pixels"),
        ("embed model set/test/images --out out", "--dense"),
        ("evaluate base data", "not labelled for one"),
        ("evaluate model set/test --class-level 1", "Give it --masks"),
        ("sweep model --data data --sizes 16", "task is segmentation"),
        ("predict base set/test/images --out out --areas", "--areas does not apply"),
        ("fit data out --model swin", "needs a ViT"),
    ],
)
def test_the_wrong_kind_of_model_is_refused(cli, command, words):
    export(small("swin_relbias_tiny"), "swin")
    code, _, err = cli(*command.split())
    assert (code, words in err, list(Path().glob("out*"))) == (1, True, []), err


def test_too_many_pixels_are_refused(cli, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_TRAINING_PIXELS", 10_000)
    assert "there are 14,000" in cli("fit", "data", "out", "--model", "base")[2]


@pytest.mark.parametrize("side", [3, 8])  # the second is higher than the images
def test_a_crop_is_a_part_of_one_image_with_its_own_features_and_classes(side):
    model, dataset = (
        timm.create_model("local-dir:model", pretrained=True).eval(),
        open_prepared(Path("data")).only("train"),
    )
    mean, std = (np.array(model.pretrained_cfg[key]) for key in ("mean", "std"))
    images = torch.tensor((np.stack([scene(seed)[0] for seed in range(4)]) / 255 - mean) / std).movedim(3, 1).float()
    maps = [own.detach() for own in model.feature_maps(model.whole_cells(images))]
    assert (model.scales, model.cell()) == ([0.5, 1], [8, 8])
    runner = Runner(model, Hardware.of("cpu", "float32"))
    cells = PaintedCells(runner, dataset.rows, list(map(dataset.masks.read, dataset.rows)))
    crops = cells.around(cells.anchors([1, 3], 20), side)
    for *features, pixels, classes in zip(*crops.maps, crops.pixels, crops.classes, strict=True):
        errors = (images[:, :, :48, :64].unfold(2, 8, 8).unfold(3, 8, 8) - pixels[:, None, None, :8, :8]).abs()
        index, row, column = np.unravel_index(int(errors.amax(dim=(1, 4, 5)).argmin()), (4, 6, 8))
        assert index in (1, 3)
        for count, crop, whole in zip((1, 2), features, maps, strict=True):
            own = whole[index, :, count * row : count * (row + side), count * column : count * (column + side)]
            assert_close(crop[:, : own.shape[1], : own.shape[2]], own, rtol=2e-3, atol=2e-3)
        expected = np.pad(scene(index)[1], (0, 64), constant_values=UNPAINTED)[8 * row :, 8 * column :]
        np.testing.assert_equal(classes.numpy(), expected[: 8 * side, : 8 * side])


def test_batch_norm_never_gets_a_channels_last_tensor():
    """On Apple's GPUs its gradients would be wrong."""
    model, layouts = timm.create_model("local-dir:model", pretrained=True).train(), []
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
        norm.register_full_backward_pre_hook(lambda _, gradients: layouts.append(gradients[0].is_contiguous()))
    model(torch.randn(2, 3, 24, 32).to(memory_format=torch.channels_last)).square().sum().backward()
    assert layouts == [True] * 18
