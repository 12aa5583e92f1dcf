"""One step of work, described by plain values so that a fresh process can rebuild it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

import timm_rope_vit

Step = Callable[[], object]

ONNX_FOLDER = "BENCHMARK_ONNX_FOLDER"  # an environment variable
NAFLEX_GRIDS = [(16, 16), (12, 21), (21, 12), (10, 25), (14, 18), (18, 14), (13, 13), (8, 24)]  # in 256 slots


@dataclass(frozen=True)
class Workload:
    model: str
    size: int | tuple[int, ...] = 224
    batch: int = 8
    train: bool = False
    bf16: bool = False
    compiled: bool = False
    backend: str = "auto"
    rotation: str = "torch"
    naflex: bool = False  # a batch of mixed shapes, in place of images
    onnx: bool = False  # exported as `--format onnx` does, and run in onnxruntime
    padded: bool = False  # counted with `image_sizes`
    arguments: dict[str, Any] = field(default_factory=dict)

    def create_model(self, device: str, **options: Any) -> nn.Module:
        """It is built for the input's size, unless the arguments name another."""
        arguments = {"img_size": self.size} | self.arguments | options
        return timm.create_model(self.model, device=device, **arguments).train(self.train)

    def exported(self) -> Path:
        """The file is kept for the run, so that a fresh process need not export it again."""
        from timm_rope_vit.exporting.to_onnx import write_graph  # a GPU machine may lack the onnx extra

        file = Path(os.environ[ONNX_FOLDER], f"{self.model}.onnx")
        if not file.exists():
            model = timm.create_model(self.model, **self.arguments).eval()
            write_graph(model, file, {"input_size": model.pretrained_cfg["input_size"]})
        return file

    def build(self, device: str) -> Step:
        if self.onnx:
            import onnxruntime  # the other cases need no extra

            options = onnxruntime.SessionOptions()
            options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next in turn
            session = onnxruntime.InferenceSession(self.exported(), options)
            images = torch.randn(self.batch, 3, self.size, self.size).numpy()
            return lambda: session.run(None, {"images": images})
        torch.manual_seed(0)
        model = self.create_model(device, drop_path_rate=0.0)
        if self.compiled:
            for module in model.modules():  # equal blocks share one graph, so this compiles in seconds
                if type(module).__name__.endswith("Block"):
                    module.compile(dynamic=False)
        sides = (self.size,) * 2 if isinstance(self.size, int) else self.size
        inputs = naflex_batch(self.batch, device) if self.naflex else torch.randn(self.batch, 3, *sides, device=device)

        def step() -> None:
            timm_rope_vit.set_attention_backend(self.backend, rotation=self.rotation)
            with torch.set_grad_enabled(self.train), torch.autocast(device, torch.bfloat16, enabled=self.bf16):
                logits = model(inputs)
            if self.train:  # the optimizer is left out: it costs every model the same
                logits.float().square().mean().backward()
                model.zero_grad()

        return step


def naflex_batch(batch: int, device: str) -> dict[str, Tensor]:
    grids = torch.tensor([NAFLEX_GRIDS[i % len(NAFLEX_GRIDS)] for i in range(batch)], device=device)
    slots, width = torch.arange(256, device=device), grids[:, 1:]
    valid = slots < grids.prod(dim=1, keepdim=True)
    coords = torch.stack((slots // width, slots % width), dim=2) * valid[:, :, None]
    return {"patches": torch.randn(batch, 256, 16 * 16 * 3, device=device), "patch_coord": coords, "patch_valid": valid}
