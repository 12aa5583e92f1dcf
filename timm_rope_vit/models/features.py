"""What `features_only=True` returns: a backbone's own maps, or a pyramid made of a ViT's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm, get_device_dtype
from timm.models import FeatureInfo
from torch import Tensor, nn

from ..layers.checks import Device, FactoryKwargs
from ..layers.patch_embed import checked_sizes, patch_counts
from ..layout.grid import zero_outside
from ..ops.resample import resample_map
from ..system.timm_private import FeatureGetterNet, feature_take_indices
from .backbone import Backbone, position_parameter_names
from .vit import VisionTransformer

STRIDES = (4, 8, 16, 32)


class Features(FeatureGetterNet):
    """timm's `features_only` wrapper, plus the hooks that optimizers and trainers look for on the root."""

    if TYPE_CHECKING:  # TorchScript would read the annotation
        model: Backbone

    def __init__(self, model: Backbone, *args: Any, **options: Any) -> None:
        super().__init__(model, *args, **options)
        self.num_classes, self.num_features = 0, model.num_features  # timm saves these with a model

    def forward(self, x: Tensor, image_sizes: Tensor | None = None) -> list[Tensor]:
        maps = self.model.forward_intermediates(
            x,
            self.out_indices,
            norm=self.norm,
            output_fmt=self.output_fmt,
            intermediates_only=True,
            image_sizes=image_sizes,
        )
        assert isinstance(maps, list)
        return maps

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return position_parameter_names(self)

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        def nested(spec: Any) -> Any:
            if isinstance(spec, str):
                return spec.replace("^", r"^model\.", 1)
            return [(nested(pattern), order) for pattern, order in spec]

        return {group: nested(spec) for group, spec in self.model.group_matcher(coarse).items()}


class Pyramid(Features):
    """Maps at strides 4, 8, 16 and 32, from the blocks that end each quarter of a ViT.

    None is coarser than `output_stride`. Its layers are new, so they live here: a backbone's checkpoint holds none,
    and a classifier has no unused ones.
    """

    def __init__(
        self, model: VisionTransformer, out_indices: int | Sequence[int] = 4, output_stride: int = 32, **options: Any
    ) -> None:
        chosen, _ = feature_take_indices(len(STRIDES), out_indices)  # type: ignore[arg-type]
        sources = [math.ceil(len(model.blocks) * (level + 1) / len(STRIDES)) - 1 for level in range(len(STRIDES))]
        blocks = sorted({sources[level] for level in chosen})
        super().__init__(model, tuple(blocks), **options)
        dim, dd = model.embed_dim, get_device_dtype(model)
        strides = [min(stride, output_stride) for stride in STRIDES]
        self.levels: Any = nn.ModuleList(
            Level(dim, strides[level], max(1, 16 // STRIDES[level]), blocks.index(sources[level]), **dd)
            for level in chosen
        )
        info = [
            {"module": f"blocks.{i}", "num_chs": dim, "reduction": r} for i, r in zip(sources, strides, strict=True)
        ]
        self.feature_info = FeatureInfo(info, tuple(chosen))

    def forward(self, x: Tensor, image_sizes: Tensor | None = None) -> list[Tensor]:
        if not isinstance(x, Tensor):
            raise ValueError("A pyramid is made of images. Pad them and pass image_sizes, in place of a NaFlex batch.")
        maps = self.model.forward_intermediates(
            x, self.out_indices, norm=self.norm, intermediates_only=True, image_sizes=image_sizes
        )
        assert isinstance(maps, list)
        patch, pad = list(self.model.patch_embed.patch_size), self.model.patch_embed.pad
        sizes = checked_sizes(image_sizes, x, patch, pad)
        grid_sizes = patch_counts(sizes, patch, pad)
        return [level(maps[level.source], patch, x.shape[2:], sizes, grid_sizes) for level in self.levels]


class Level(nn.Module):
    """Normalise a map, and resize it to a stride. It starts as no more than that, so frozen features serve at once.

    The two finer levels also learn what lies where within a patch, starting from zero.
    """

    def __init__(
        self, dim: int, stride: int, zoom: int, source: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        dd: FactoryKwargs = {"device": device, "dtype": dtype}
        self.stride, self.source, self.zoom = stride, source, zoom
        self.norm = LayerNorm(dim, **dd)
        self.detail = nn.Linear(dim, dim * self.zoom**2, bias=False, **dd) if self.zoom > 1 else None
        if self.detail is not None:
            nn.init.zeros_(self.detail.weight)

    def forward(
        self, x: Tensor, patch: list[int], image: list[int], sizes: Tensor | None, grid_sizes: Tensor | None
    ) -> Tensor:
        """In a batch of mixed sizes, `sizes` and `grid_sizes` are each image's own, in pixels and in patches."""
        x = self.norm(x.permute(0, 2, 3, 1))
        size = [(side + self.stride - 1) // self.stride for side in image]
        steps = [self.stride / patch[0], self.stride / patch[1]]
        y = resample_map(x.permute(0, 3, 1, 2), size, steps, grid_sizes)
        if self.detail is not None:
            detail = F.pixel_shuffle(self.detail(x).permute(0, 3, 1, 2), self.zoom)
            zoomed = None if grid_sizes is None else grid_sizes * self.zoom
            y = y + resample_map(detail, size, [step * self.zoom for step in steps], zoomed)
        return zero_outside(y, patch_counts(sizes, [self.stride, self.stride], True), 1)


def backbone_of(model: nn.Module) -> Backbone:
    return model.model if isinstance(model, Features) else cast(Backbone, model)
