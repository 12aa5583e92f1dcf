import pytest
import torch
from designs import plain_vit
from torch.testing import assert_close

from timm_rope_vit import convert
from timm_rope_vit.distillation.outputs import outputs_of
from timm_rope_vit.distillation.targets import Targets, position_map


@torch.no_grad()
@pytest.mark.parametrize(("tiles_down", "tiles_across"), [(1, 1), (1, 4), (3, 2)])
def test_a_large_image_gets_the_mean_of_its_tiles(tiles_down, tiles_across):
    teacher, subtracted = convert(plain_vit()).eval(), torch.randn(4, 4, 32)
    rows, columns = 2 + 2 * tiles_down, 2 + 2 * tiles_across
    images = torch.randn(2, 3, 4 * rows, 4 * columns)
    patches, inner = torch.zeros(2, 2, rows, columns, 32, dtype=torch.float64)
    coverage, logits = torch.zeros(rows, columns, 1), []
    for top in range(0, rows - 3, 2):
        for left in range(0, columns - 3, 2):
            tile = outputs_of(teacher, images[..., 4 * top : 4 * top + 16, 4 * left : 4 * left + 16], [0])
            patches[:, top : top + 4, left : left + 4] += tile.patches - subtracted
            inner[:, top : top + 4, left : left + 4] += tile.inner[0].movedim(1, -1)
            coverage[top : top + 4, left : left + 4] += 1
            logits.append(tile.logits)

    targets = Targets(teacher, subtracted)(images, [0])
    assert_close(targets.patches, (patches / coverage).float(), rtol=0, atol=1e-4)
    assert_close(targets.inner[0].movedim(1, -1), (inner / coverage).float(), rtol=0, atol=1e-4)
    assert_close(targets.logits, torch.stack(logits).mean(dim=0), rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_map_holds_the_embedding_and_not_the_sky():
    teacher = convert(plain_vit(num_classes=0, final_norm=False)).eval()
    for block in teacher.blocks:  # so that a patch's features are its projection plus its embedding
        for parameter in (*block.attn.proj.parameters(), *block.mlp.fc2.parameters()):
            parameter.zero_()
    street = torch.zeros(1, 3, 16, 16)
    street[:, :, :8] = 1
    embedding = (teacher.pos_embed - teacher.pos_embed.mean(dim=1)).view(4, 4, 32)
    patches = outputs_of(teacher, street, []).patches[0]
    sky = patches - patches.mean(dim=(0, 1)) - embedding

    assert (position_map(teacher, [street] * 400) - embedding).norm() < 0.15 * sky.norm()
