"""From a prepared folder to a classifier: run a frozen backbone once, and fit a linear head on its features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..data.labelled import Sample, held_out_split, image_id, prepared_split
from ..data.prepared import CLASS_MAP, read_classes, read_record
from ..data.source.reading import listed
from ..evaluation.evaluate import evaluate
from ..hub.card import Provenance
from ..hub.naflex import max_seq_len_of
from ..hub.seen_images import read_seen_images
from ..hub.training import record_training
from ..inference.embed import embedder
from ..inference.running import outputs_of_samples
from ..models.backbone import Backbone
from .backbone import open_backbone
from .fitted import Fitted, Suspect
from .linear import fit_head


def fit_classifier(data: Path, source: str, device: torch.device, batch_size: int) -> Fitted:
    classes, samples = read_classes(data), prepared_split(data, "train")
    split, held_out = held_out_split(data)
    _check_classes(classes, samples, data)

    record = read_record(data)
    model = open_backbone(source, record["channels"])
    preprocessing = {"white_level": record["white_level"], "max_seq_len": max_seq_len_of(model)}
    model.reset_classifier(0)
    record_training(model, "classification", preprocessing)
    features, samples = _features(model.to(device), samples, batch_size)
    _check_classes(classes, samples, data)

    output_of = {name: output for output, name in enumerate(classes)}
    targets = np.array([output_of[sample.label] for sample in samples])
    _, groups = np.unique([sample.group or sample.file for sample in samples], return_inverse=True)
    head = fit_head(features, targets, groups)
    model.reset_classifier(len(classes))
    model.get_classifier().load_state_dict({"weight": torch.tensor(head.weight), "bias": torch.tensor(head.bias)})
    model.pretrained_cfg.update(num_classes=len(classes), label_names=classes, label_descriptions=None)

    seen = read_seen_images(source) | {image_id(sample.file) for sample in samples}
    summary = f"A linear head on a frozen backbone, fitted on {len(samples):,} images of {len(classes):,} classes."
    if np.isnan(head.probabilities).all():
        summary += " Too few were unrelated to cross-validate it, so its probabilities are not calibrated."
    stated = evaluate(model, held_out, seen, batch_size).for_card(data.resolve().name, split)
    return Fitted(model, Provenance(summary, stated, seen), _suspects(samples, targets, head.probabilities, classes))


def _check_classes(classes: Sequence[str], samples: Sequence[Sample], data: Path) -> None:
    labels, remedy = {sample.label for sample in samples}, "Correct your photos, and run `timm-rope-vit prepare` again."
    if len(labels) < 2:
        raise ValueError(f"A classifier needs images of two classes, but {data / 'train'} has {len(labels)}. {remedy}")
    if strangers := sorted(labels - set(classes)):
        raise ValueError(f"{data / CLASS_MAP} lacks these classes: {listed(strangers)}. {remedy}")
    if empty := [name for name in classes if name not in labels]:
        raise ValueError(f"These classes have no training image that can be read: {listed(empty)}. {remedy}")


def _features(model: Backbone, samples: Sequence[Sample], batch_size: int) -> tuple[np.ndarray, list[Sample]]:
    """(images, width), and the samples that could be read."""
    features = np.empty((len(samples), model.head_hidden_size), np.float32)
    kept: list[Sample] = []
    for vector, sample in outputs_of_samples(model, samples, "Embedding", batch_size, embedder(model)):
        features[len(kept)] = vector.numpy()
        kept.append(sample)
    return features[: len(kept)], kept


def _suspects(
    samples: Sequence[Sample], targets: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]
) -> list[Suspect]:
    own = probabilities[np.arange(len(targets)), targets]
    (doubted,) = np.nonzero(own < probabilities.max(axis=1))  # false for NaN
    suspects = [Suspect(samples[i], float(own[i]), classes[probabilities[i].argmax()]) for i in doubted.tolist()]
    return sorted(suspects, key=lambda suspect: suspect.probability)
