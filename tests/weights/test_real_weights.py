"""Conversion of downloaded weights, against transformers' own models on a real photo."""

import pytest
import timm
import torch
import transformers
from PIL import Image
from real_weights import dinov2_small, google_vit_base
from sklearn.datasets import load_sample_image
from torch.testing import assert_close

from timm_rope_vit import convert

pytestmark = pytest.mark.slow


def photo_for(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return transform(Image.fromarray(load_sample_image("flower.jpg")))[None]


@torch.no_grad()
def test_dinov2_keeps_its_features_unless_rope_starts_at_full_strength():
    source = dinov2_small()
    photo = photo_for(source)
    features = convert(source, rope="mixed", rel_bias="table").forward_features(photo)
    theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(photo).last_hidden_state
    print(
        "largest differences:", (features - source.forward_features(photo)).abs().max(), (features - theirs).abs().max()
    )
    assert_close(features, source.forward_features(photo), rtol=0, atol=2e-4)
    assert_close(features, theirs, rtol=0, atol=2e-4)
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        rotated = convert(source, rope="axial", exact=False).forward_features(photo)
    similarity = torch.cosine_similarity(rotated, features, dim=-1).mean()
    print("cosine similarity with axial RoPE:", similarity)
    assert similarity < 0.5


@torch.no_grad()
def test_googles_vit_names_the_same_class():
    source = google_vit_base()
    converted = convert(source, rope="mixed")
    photo = photo_for(converted)
    logits = converted(photo)
    original = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    theirs = original(photo).logits
    print("largest differences:", (logits - source(photo)).abs().max(), (logits - theirs).abs().max())
    assert_close((logits, logits), (source(photo), theirs), rtol=0, atol=2e-4)
    assert converted.pretrained_cfg["label_names"][logits.argmax()] == original.config.id2label[int(theirs.argmax())]
