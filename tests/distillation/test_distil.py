import random
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from designs import SAM, plain_vit
from PIL import Image
from sklearn.datasets import load_sample_image
from support import small
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import timm_rope_vit
from timm_rope_vit import convert, distil, export
from timm_rope_vit.data.crops import Crops, hold_out
from timm_rope_vit.distillation import resuming
from timm_rope_vit.distillation.batches import Batch, Shape, cut_batches, own_shape, plain_batches
from timm_rope_vit.distillation.rope_fit import _add_waves, _amplitudes, _sort_channels
from timm_rope_vit.distillation.table_fit import fit_tables
from timm_rope_vit.formats.notes import read_note
from timm_rope_vit.hub.folder import model_arguments
from timm_rope_vit.hub.outputs import has_projection

pytestmark = pytest.mark.filterwarnings("ignore:On held-out crops")
TEMPLE = Image.fromarray(load_sample_image("china.jpg"))
SCAN = TEMPLE.reduce(4)


def cosines(model):
    """Of the patches, before and after."""
    return tuple(
        map(
            float,
            re.search(r"patches went from (\S+) to (\S+),", read_note(model.pretrained_cfg, "distilled")).groups(),
        )
    )


@pytest.mark.slow
def test_real_dinov2_regains_its_features_without_an_embedding():
    model = distil("facebook/dinov2-small", TEMPLE, img_size=112, steps=10)
    before, after = cosines(model)
    assert after > before + 0.15

    source, flower = convert("facebook/dinov2-small"), Image.fromarray(load_sample_image("flower.jpg"))
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(flower)[None]
    with torch.no_grad():
        assert torch.cosine_similarity(model.forward_features(x), source.forward_features(x), dim=-1).mean() > 0.55


def test_the_fit_finds_the_table_that_a_teacher_has():
    teacher, x = small("vit_relbias_tiny"), torch.randn(8, 3, 16, 16)
    student = convert(teacher)
    for block in student.blocks:
        block.attn.rel_bias.reset_parameters()
    assert not torch.allclose(student(x), teacher(x), atol=0.05)
    fit_tables(student, teacher, x)
    assert_close(student(x), teacher(x), rtol=0, atol=0.01)
    assert student.blocks[0].attn.fused_attn


@torch.no_grad()
def test_sorting_a_heads_channels_keeps_its_output_and_puts_the_strongest_first():
    attn, x, order = convert(plain_vit()).blocks[0].attn, torch.randn(8, 17, 32), torch.randperm(8)
    expected = attn(x, [4, 4])
    _sort_channels(attn, x, order)
    assert_close(attn(x, [4, 4]), expected, rtol=0, atol=1e-4)
    q, k, _ = attn.qkv(x).view(-1, 3, 2, 8, 2).square().mean(dim=0)
    assert ((q * k).sum(dim=2)[:, order].diff() < 0).all()


@torch.no_grad()
def test_a_table_that_is_made_of_ropes_waves_is_reproduced():
    with_table, with_rope = (small(name).blocks[0].attn for name in ("vit_relbias_tiny", "vit_rope_axial_tiny"))
    dy, dx = torch.meshgrid(*[torch.arange(-3.0, 4)] * 2, indexing="ij")
    with_table.rel_bias.table.copy_(torch.stack(((dx - 0.5).cos() + 0.5 * dy.sin(), -(dy + 1).cos())))
    with_table.qkv.weight[:64], with_table.qkv.bias[:64] = 0, 0
    with_table.rel_bias.prefix.fill_(-1e4)
    with_rope.load_state_dict(with_table.state_dict(), strict=False)
    pairs = torch.tensor([0, 4])
    amplitudes = _amplitudes(with_table.rel_bias.table, with_rope.rope.freqs[:, 0, pairs].flip(0), [4, 4])
    _add_waves(with_rope, pairs, amplitudes / with_rope.scale)
    x, mask = torch.randn(2, 17, 32), torch.arange(17) > 0
    assert_close(with_rope(x, [4, 4], mask[None])[:, 1:], with_table(x, [4, 4])[:, 1:], rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (plain_vit, {}, {"rel_bias": "table", "abs_pos": False, "coords": "index", "window_size": (4, 4)}),
        (lambda: plain_vit(reg_tokens=2, num_classes=0), {"img_size": (12, 20)}, {"window_size": (3, 5)}),
        (lambda: plain_vit(class_token=False, global_pool="map", pre_norm=True), {}, {"rel_bias": "table"}),
        (lambda: plain_vit(num_classes=1), {"rope": "axial"}, {"rel_bias": "none", "rope_theta": 100}),
        (plain_vit, {"rope": "mixed", "window_size": 0}, {"abs_pos": False, "window_size": 0}),
        (plain_vit, {"size_range": (8, 24), "rel_bias": "table"}, {"rope": "none", "coords": "rescaled"}),
        (plain_vit, {"abs_pos": True, "in_chans": 2}, {"in_chans": 2, "rel_bias": "none"}),
        (plain_vit, {"in_chans": 5, "patch_size": (2, 4, 4)}, {"in_chans": 5, "patch_size": (2, 4, 4)}),
        (lambda: small("swin_relbias_tiny"), {"window_size": 1, "rope": "axial"}, {"rope": "axial"}),
        (lambda: small("vit_relbias_tiny", **SAM, window_size=4), {"window_size": 2}, {"abs_pos": True}),
    ],
)
def test_any_source_and_request_gains_agreement(source, options, expected):
    source = source()
    untouched, random_state = {key: t.clone() for key, t in source.state_dict().items()}, torch.get_rng_state()
    model = distil(source, (SCAN.rotate(angle) for angle in range(0, 360, 9)), steps=60, **options)
    before, after = cosines(model)
    assert after > before
    assert expected.items() <= model_arguments(model).items()
    assert_close(source.state_dict(), untouched, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_training_at_many_sizes_gives_an_ordinary_model_that_follows_its_source_at_each():
    source, photos = convert(plain_vit()), [SCAN.rotate(angle) for angle in range(0, 360, 9)]
    model = distil(source, photos, size_range=(8, 40), steps=120)
    assert {"rope": "axial", "coords": "rescaled", "abs_pos": False}.items() <= model_arguments(model).items()
    assert "At 40 px, the cosine" in read_note(model.pretrained_cfg, "distilled")
    rebuilt = timm.create_model(model.pretrained_cfg["architecture"], **model_arguments(model)).eval()
    rebuilt.load_state_dict(model.state_dict())

    def logits(model, size):
        transform = timm.data.create_transform(size, crop_pct=1.0, crop_mode="squash", mean=[0.5] * 3, std=[0.5] * 3)
        return model(torch.stack([transform(SCAN.rotate(angle)) for angle in range(4, 360, 20)]))

    untrained = distil(source, photos, size_range=(8, 40), steps=1)
    for size in ((3, 8, 8), (3, 24, 48), (3, 40, 40)):
        errors = [(logits(own, size) - logits(source, (3, 16, 16))).norm() for own in (rebuilt, untrained)]
        assert errors[0] < 0.8 * errors[1], size


def test_the_command_writes_an_ordinary_model_whose_card_says_so(cli, tmp_path):
    export(convert(plain_vit()), tmp_path / "source", license="mit")
    SCAN.save(tmp_path / "scan.png")
    code, out, err = cli(
        "distil", tmp_path / "source", tmp_path / "scan.png", tmp_path / "out", "--steps", 1, "--rope", "axial"
    )
    assert (code, "held-out crops" in out, "Use more steps" in err) == (0, True, True)
    assert "Step 1 of 1, 00:00 left.\n" in err and "\r" not in err
    assert out.endswith("The copy does not follow the source, and cannot take its place.\n")
    card = (tmp_path / "out/README.md").read_text()
    assert all(
        words in card for words in ("Distilled from another model", "derived", "license: mit", "the patches went from")
    )
    pyramid = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True, features_only=True, pyramid=True)
    assert [y.shape[-1] for y in pyramid(torch.randn(1, 3, 32, 64))] == [16, 8, 4, 2]
    assert {path.name for path in tmp_path.iterdir()} == {"source", "scan.png", "out"}


def test_a_distilled_clip_still_embeds_with_its_projection(tmp_path):
    source = plain_vit(pre_norm=True)
    torch.nn.init.zeros_(source.head.bias)
    export(distil(source, SCAN, steps=2), tmp_path)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert has_projection(model)
    assert "cosine of the projection" in read_note(model.pretrained_cfg, "distilled")


def test_the_rate_warms_up_and_decays_and_a_close_copy_is_called_so():
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[-1]["lr"])):
        model = distil(small("vit_rope_axial_tiny", depth=1), SCAN, steps=40, batch_size=1, rope="mixed")
    assert rates == pytest.approx([7e-5 * share for share in (0.5, *(left / 40 for left in range(39, 0, -1)))])
    assert read_note(model.pretrained_cfg, "distilled").endswith("The copy follows the source closely.")


def test_an_accelerator_is_fed_in_order_without_other_processes(monkeypatch):
    """A spawned process would run the caller's script again."""
    monkeypatch.delattr("multiprocessing.process.BaseProcess.start")
    teacher, moved = convert(plain_vit()).to("meta"), []
    to = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda pixels, device: moved.append(pixels) or to(pixels, device))
    crops = SimpleNamespace(cut=lambda number, *sizes: [torch.full((3, *size), number).byte() for size in sizes])
    batches = [*plain_batches(41, 2, own_shape(teacher)), Batch(range(50, 54), Shape((24, 32), (8, 8), side_by_side=2))]
    *_, plain, joined = cut_batches(crops, batches, teacher)
    assert [images.shape for images in (*plain, *joined)] == [(1, 3, 16, 16)] * 2 + [(2, 3, 24, 64), (2, 3, 8, 16)]
    firsts = [pixels[:, 0, 0, 0].tolist() for pixels in moved if pixels.is_cpu]
    assert firsts[::2] == firsts[1::2] == [[n, n + 1] for n in range(0, 40, 2)] + [[40], [50, 52]]


@pytest.mark.parametrize("size_range", [None, (8, 32)])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch, size_range):
    distil = partial(timm_rope_vit.distil, size_range=size_range)
    source, file = plain_vit(), tmp_path / "run.safetensors"
    expected, save, steps = distil(source, SCAN, steps=6), resuming.SavedRun.save_if_due, []

    def save_and_stop(self, student, optimizer, step):
        save(self, student, optimizer, step)
        steps.append(step)
        if (maps := Path("/proc/self/maps")).exists():  # Windows could not have replaced a file that is mapped
            assert file.name not in maps.read_text()
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(resuming.SavedRun, "save_if_due", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        distil(source, SCAN, steps=6, checkpoint=file)
    with pytest.raises(ValueError, match="not from a run with this source"):
        distil(plain_vit(), SCAN, steps=6, checkpoint=file)
    assert_close(distil(source, SCAN, steps=6, checkpoint=file).state_dict(), expected.state_dict())
    assert steps == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("photos", [1, 20])
def test_no_training_crop_shows_what_is_held_out(photos, seed, tmp_path):
    size = random.Random(seed).choice([(160, 64), (64, 160)])
    files = [str(tmp_path / f"{index}.png") for index in range(photos)]
    for file in files:
        Image.new("RGB", size).save(file)
    train, held_out = hold_out(files, 100, (16, 16), seed)
    for region in held_out:
        pixels = np.zeros((min(size), max(size), 3), np.uint8)
        pixels[:, int(region.start * 160) + 8 * (photos == 1) :] = 255  # resampling reads a little past an edge
        Image.fromarray(pixels if size[0] > size[1] else pixels.swapaxes(0, 1)).save(region.file)
    assert not any(Crops(train, 3, seed).cut(index, (16, 16))[0].any() for index in range(50))
    assert any(Crops(held_out, 3, seed).cut(index, (16, 16))[0].any() for index in range(10))


def test_a_damaged_photo_costs_only_itself_and_a_scan_is_decoded_once(tmp_path, monkeypatch):
    files = [str(tmp_path / f"{index}.png") for index in range(3)]
    for file in files[:2]:
        Image.effect_noise((160, 64), 50).save(file)
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:200])
    with pytest.warns(UserWarning, match="Skipped 1 of the photos.*2.png"):
        train, _ = hold_out(files, 100, (16, 16), seed=0)
    crops = Crops(train, 3, seed=0)
    monkeypatch.delattr("timm_rope_vit.data.crops.read_image")
    assert sorted(region.file for region in train) == files[:2]
    assert all(crops.cut(index, (16, 16))[0].any() for index in range(6))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([SCAN.reduce(4)] * 3, {}, "at least 16 photos"),
        ([], {}, "there are 0"),
        ([torch.zeros(3, 64, 64)], {}, "one is a Tensor"),
        (SCAN, {"steps": 0}, "must be positive"),
        (SCAN, {"size_range": (64, 32)}, "the smallest side and then the largest"),
        (SCAN, {"size_range": 64}, "the smallest side and then the largest"),
        (SCAN, {"abs_pos": True}, "Ask for a change"),
        (SCAN, {"patch_size": (2, 4)}, "inflates an image model"),
    ],
)
def test_bad_input_is_refused_before_any_training(images, options, message, monkeypatch):
    monkeypatch.delattr(torch.optim, "AdamW")
    with pytest.raises(ValueError, match=message):
        distil(plain_vit(), images, **options)
