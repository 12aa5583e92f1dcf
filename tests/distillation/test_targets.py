import pytest
import torch
from designs import plain_vit
from tiling import TiledTargets
from torch.testing import assert_close

from timm_rope_vit import convert
from timm_rope_vit.distillation.outputs import outputs_of
from timm_rope_vit.distillation.targets import position_map


@torch.no_grad()
@pytest.mark.parametrize(("tiles_down", "tiles_across"), [(1, 1), (1, 4), (3, 2)])
def test_a_large_image_gets_the_mean_of_its_tiles(tiles_down, tiles_across):
    teacher, subtracted = convert(plain_vit()).eval(), torch.randn(32, 4, 4)
    rows, columns = 2 + 2 * tiles_down, 2 + 2 * tiles_across
    images = torch.randn(2, 3, 4 * rows, 4 * columns)
    patches = torch.zeros(2, 32, rows, columns, dtype=torch.float64)
    coverage, logits = torch.zeros(rows, columns), []
    for top in range(0, rows - 3, 2):
        for left in range(0, columns - 3, 2):
            tile = outputs_of(teacher, images[..., 4 * top : 4 * top + 16, 4 * left : 4 * left + 16])
            patches[..., top : top + 4, left : left + 4] += tile.patches - subtracted
            coverage[top : top + 4, left : left + 4] += 1
            logits.append(tile.logits)

    targets = TiledTargets(teacher, subtracted)(images)
    assert_close(targets.patches, (patches / coverage).float(), rtol=0, atol=1e-4)
    assert_close(targets.logits, torch.stack(logits).mean(dim=0), rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_branches_add_up_to_what_the_blocks_add():
    model, images = convert(plain_vit(final_norm=False, init_values=0.5)).eval(), torch.randn(2, 3, 16, 24)
    with model.blocks[0].register_forward_pre_hook(lambda _, inputs: setattr(model, "entering", inputs[0])):
        outputs = outputs_of(model, images, with_branches=True)
    added = torch.cat((outputs.branch_prefixes, outputs.branch_maps.flatten(3)), dim=3).sum(dim=1).mT
    assert_close(model.entering + added, model.forward_features(images), rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_map_holds_the_embedding_and_not_the_sky():
    teacher = convert(plain_vit(num_classes=0, final_norm=False)).eval()
    for block in teacher.blocks:  # so that a patch's features are its projection plus its embedding
        for parameter in (*block.attn.proj.parameters(), *block.mlp.fc2.parameters()):
            parameter.zero_()
    street = torch.zeros(1, 3, 16, 16)
    street[:, :, :8] = 1
    embedding = (teacher.pos_embed - teacher.pos_embed.mean(dim=1)).mT.reshape(32, 4, 4)
    patches = outputs_of(teacher, street).patches[0]
    sky = patches - patches.mean(dim=(1, 2), keepdim=True) - embedding

    assert (position_map(teacher, [street] * 400) - embedding).norm() < 0.15 * sky.norm()
