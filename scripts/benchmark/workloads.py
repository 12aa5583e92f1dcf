"""One step of work, described by plain values so that a fresh process can rebuild it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
from timm.layers import apply_rot_embed_cat

import timm_rope_vit
from timm_rope_vit.ops.rotation import rotate

Step = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    model: str  # a registered name, or "timm's rotation" or "our rotation" alone
    size: int = 224
    batch: int = 8
    train: bool = False
    bf16: bool = False
    compiled: bool = False
    backend: str = "auto"
    rotation: str = "torch"

    def build(self, device: str) -> Step:
        torch.manual_seed(0)
        work = self._rotate(device) if self.model.endswith("rotation") else self._run_model(device)

        def step() -> None:
            timm_rope_vit.set_attention_backend(self.backend, rotation=self.rotation)
            with torch.set_grad_enabled(self.train):
                work()

        return step

    def _run_model(self, device: str) -> Step:
        model = timm.create_model(self.model, img_size=self.size, drop_path_rate=0.0, device=device)
        model.train(self.train)
        if self.compiled:
            for module in model.modules():  # equal blocks share one graph, so this compiles in seconds
                if type(module).__name__.endswith("Block"):
                    module.compile(dynamic=False)
        images = torch.randn(self.batch, 3, self.size, self.size, device=device)

        def work() -> None:
            with torch.autocast(device, torch.bfloat16, enabled=self.bf16):
                logits = model(images)
            if self.train:  # the optimizer is left out: it costs every model the same
                logits.float().square().mean().backward()
                model.zero_grad()

        return work

    def _rotate(self, device: str) -> Step:
        """ViT-S's q and k in one block. Both sides start from what their model computes once per image size."""
        grid = (self.size // 16,) * 2
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        qkv = torch.randn(self.batch, 1 + grid[0] * grid[1], 3, 6, 64, device=device, dtype=dtype)
        if self.model == "our rotation":
            angles = torch.nn.functional.pad(timm_rope_vit.AxialRope(64, device=device)(grid)[None], (0, 0, 0, 0, 1, 0))
            return partial(rotate, *qkv.unbind(2)[:2], angles, "complex")
        table = timm.layers.RotaryEmbeddingCat(64, temperature=100, in_pixels=False, device=device).get_embed(grid)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return lambda: [torch.cat((t[:, :, :1], apply_rot_embed_cat(t[:, :, 1:], table)), 2).type_as(v) for t in (q, k)]
