import pytest
import torch
from support import small
from torch.testing import assert_close

from timm_rope_vit import pad_batch


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_mixed_tiny"])
def test_a_loader_gives_each_image_its_own_output(name):
    model, images = small(name), [torch.randn(3, *size) for size in ((9, 30), (20, 7), (16, 16))]
    ((batch, image_sizes, labels),) = torch.utils.data.DataLoader(
        list(zip(images, [4, 0, 2], strict=True)), 3, collate_fn=pad_batch
    )
    assert labels.tolist() == [4, 0, 2]
    assert_close(pad_batch(images), (batch, image_sizes))
    assert_close(model(batch, image_sizes=image_sizes), torch.cat([model(x[None]) for x in images]), rtol=0, atol=1e-4)
    for call in (model, model.forward_features, small(name, features_only=True)):
        with pytest.raises(ValueError, match="pad_batch"):
            call(images)


@pytest.mark.parametrize("images", [[], [torch.ones(4, 4)], [torch.ones(3, 4, 4), torch.ones(1, 4, 4)], ["a.png"]])
def test_what_is_no_list_of_images_is_refused(images):
    with pytest.raises(ValueError, match=r"image|tensors"):
        pad_batch(images)
