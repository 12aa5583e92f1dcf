import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..data.dataset import open_prepared
from ..data.prepared import image_id
from ..formats.notes import write_note
from ..hub.card import Provenance
from ..hub.folder import ModelFolder, read_provenance, save_own
from ..importing.convert import convert
from ..importing.describe import describe
from ..inference.running import Hardware, ModelSource, Runner
from ..models.backbone import Backbone
from ..models.segmenter import Segmenter
from ..system.devices import Device
from ..tasks import card_of, task_named
from ..tasks.evaluation import NoScoreError
from ..tasks.interface import Fitted


def fit(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: ModelSource = "vit_relbias_dinov2_small",
    scales: Sequence[float] | None = None,
    seed: int = 0,
    batch_size: int = 32,
    device: Device = None,
    precision: str = "auto",
    overwrite: bool = False,
) -> Fitted:
    """Make a classifier or a segmenter, by fitting a head on a frozen backbone. Only training images decide it.

    Args:
        data: A folder that `prepare` wrote.
        out: The model folder to write.
        model: The backbone: a name, a Hub id, a folder, or a model, which is left as it is.
        scales: Those at which a segmenter sees each image, such as (1, 2). By default the masks decide.
        seed: Decides a segmenter's crops, and the photos on which a classifier's design is chosen.
        batch_size: The images that run at once.
        device: By default a GPU, if there is one.
        precision: The backbone's, "bf16" or "float32". The default is bf16 where the device has instructions for it.
        overwrite: Replace an earlier model.
    """
    folder, hardware = ModelFolder(out, overwrite, [model]), Hardware.of(device, precision, batch_size)
    dataset = open_prepared(Path(data))
    task = task_named(dataset.task)
    options = task.own(task.fit_options, scales=scales)
    with torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else []):
        torch.manual_seed(seed)
        fitted = task.fit(Runner(_open_backbone(model, dataset.channels), hardware), dataset, seed, **options)
    levels = dataset.levels.as_options() if dataset.levels else {}
    for name in ("black_level", "white_level"):
        write_note(fitted.model.pretrained_cfg, name, levels.get(name))

    seen = read_provenance(model).seen_images | {image_id(row.file) for row in dataset.only("train").rows}
    provenance = Provenance(fitted.summary, None, seen, fitted.local_files)
    split, held_out = dataset.held_out()
    try:
        evaluation = replace(task.evaluate(Runner(fitted.model, hardware), held_out, provenance), split=split)
    except NoScoreError as error:
        fitted = replace(fitted, summary=f"{fitted.summary} No score is stated. {error}")
    else:
        fitted = replace(fitted, evaluation=evaluation)
        provenance = replace(provenance, score=evaluation.for_card())
    folder.write(fitted.model, card_of(fitted.model), replace(provenance, summary=fitted.summary), save_own)
    return fitted


def _open_backbone(source: ModelSource, channels: int) -> Backbone:
    model = convert(source).float().eval()
    if model.patch_embed.num_axes == 3:
        raise ValueError("This backbone takes clips or volumes, but fit reads images. Choose an image model.")
    if isinstance(model, Segmenter):
        model = describe(model).create(pretrained=True, pixel_head_chans=0, pixel_head_scales=(), num_classes=0).eval()
    own_channels = model.in_chans
    if channels == own_channels:
        return model
    model = convert(model, in_chans=channels)
    if channels > own_channels:  # a new band starts with no weight, and a frozen backbone would never see it
        kernel = model.patch_embed.proj.weight.detach()
        kernel[:, own_channels:] = kernel[:, :own_channels].mean(dim=1, keepdim=True)
        kernel *= own_channels / channels
    return model
