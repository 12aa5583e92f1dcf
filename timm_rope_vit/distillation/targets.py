"""What a student is to give: its teacher's outputs, less the teacher's map of position."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.backbone import Backbone
from .outputs import Outputs, outputs_of


@dataclass(frozen=True)
class Targets:
    teacher: Backbone
    position_map: Tensor | None = None  # (width, rows, columns), taken from the patches of each tile

    @torch.no_grad()
    def __call__(self, images: Tensor, with_branches: bool = False) -> Outputs:
        outputs = outputs_of(self.teacher, images, with_branches)
        return outputs if self.position_map is None else outputs._replace(patches=outputs.patches - self.position_map)


@torch.no_grad()
def position_map(teacher: Backbone, batches: Iterable[Tensor]) -> Tensor:
    """What the teacher's patches hold at each place, whatever they show. A student would learn it from the edges.

    Each batch is rolled to a random offset. Otherwise a street's sky, always at the top, would count as position.
    """
    total, count = torch.zeros(()), 0
    for images in batches:
        offsets = [int(torch.randint(side, ())) for side in images.shape[2:]]
        total = total + outputs_of(teacher, images.roll(offsets, dims=(2, 3))).patches.sum(dim=0)
        count += len(images)
    return (total - total.mean(dim=(1, 2), keepdim=True)) / count
