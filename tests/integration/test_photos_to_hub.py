"""The newcomer's whole route, with real weights. It needs TIMM_CHECKOUT."""

import json
import os
import random

import pytest
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from support import COMMAND, photos, python, run

CLASSIFY = """
import json, sys, timm, timm_rope_vit, torch
from PIL import Image
model = timm.create_model("hf-hub:me/sights", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.stack([transform(Image.open(file)) for file in sys.argv[1:]])
print(json.dumps([model.pretrained_cfg["label_names"][index] for index in model(images).argmax(dim=1)]))
"""


def write_download(root):
    """Crops of two photos' subjects, as an archive unpacks. The test crops share no pixel with the training ones."""
    draw, on_its_side = random.Random(0), Image.Exif()
    on_its_side[ExifTags.Base.Orientation] = 6
    for name, file in (("temple garden", "china.jpg"), ("fleur d'été", "flower.jpg")):
        photo = Image.fromarray(load_sample_image(file))
        for split, tops in (("training_set", range(20, 60)), ("test_set", range(220, 260))):
            folder = root / "archive (1)" / split / split / name
            folder.mkdir(parents=True)
            (folder / "Thumbs.db").write_bytes(b"\0")
            for index in range(8):
                left, top = draw.randrange(100, 300), draw.choice(tops)
                crop = photo.crop((left, top, left + 160, top + 160))
                if split == "training_set" and index % 2:
                    crop.transpose(Image.Transpose.ROTATE_90).save(folder / f"{index}.JPG", exif=on_its_side)
                else:
                    crop.save(folder / f"{index}.webp")
            (folder / "cut short.jpg").write_bytes(b"\xff\xd8\xff")


@pytest.fixture
def follow_the_printed_commands(timm_checkout, tmp_path):
    shell = os.environ | {"TIMM": str(timm_checkout), "PATH": f"{COMMAND.parent}:{os.environ['PATH']}"}

    def follow(*arguments):
        printed = run(COMMAND, "prepare", *arguments, cwd=tmp_path)
        commands = [line for line in printed.splitlines() if line.startswith("  timm-rope-vit")]
        run("bash", "-ec", "\n".join(commands), cwd=tmp_path, env=shell)

    return follow


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rotated", "16 bits", "plain", "transparent", "four bands"])  # the first two are grey
def test_the_printed_commands_train_a_model_that_predict_agrees_with(follow_the_printed_commands, tmp_path, kind):
    files = sorted(photos(tmp_path / "photos", kind, per_class=4).glob("*/*"))
    rows = [
        f"{file.parent.name}/{file.name},{file.parent.name},{'test' if file.stem == '0' else 'train'}" for file in files
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,split", *rows]))
    follow_the_printed_commands("photos", "data", "--labels", "labels.csv")
    # export has checked that the model scores on the prepared images what it scored in train.py.
    copies = [next(tmp_path.glob(f"data/*/{file.parent.name}/{file.stem}-*")) for file in files]
    results = json.loads(run(COMMAND, "predict", "data-model", *files, *copies, "--json", cwd=tmp_path))
    probabilities = [{guess["label"]: guess["probability"] for guess in result["classes"]} for result in results]
    assert probabilities[: len(files)] == [pytest.approx(of_copy, abs=1e-4) for of_copy in probabilities[len(files) :]]
    assert "test images, which chose nothing" in (tmp_path / "data-model/README.md").read_text()


@pytest.mark.slow
def test_an_untidy_download_becomes_a_shared_model(follow_the_printed_commands, env, tmp_path):
    write_download(tmp_path / "download")
    follow_the_printed_commands("download", "sights")
    run(COMMAND, "push", "sights-model", "me/sights", cwd=tmp_path, env=env)

    held_out = sorted(tmp_path.glob("download/*/test_set/*/*/*.webp"))
    found = json.loads(python(CLASSIFY, *held_out, env=env))
    assert len(held_out) == 16
    assert sum(name == file.parent.name for name, file in zip(found, held_out, strict=True)) >= 14
