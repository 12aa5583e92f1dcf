"""Keep the state of a distillation in a file, so that an interrupted one goes on where it was."""

import hashlib
import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ..system.staging import recover, staged

_SECONDS_BETWEEN_SAVES = 60


class SavedRun:
    """`settings` must hold whatever decides the run. Without a `file`, nothing is kept."""

    def __init__(self, file: Path | None, settings: object) -> None:
        self.file = file
        self.run, self.saved_at = hashlib.sha256(repr(settings).encode()).hexdigest(), time.monotonic()
        self.steps_done = self._saved_steps()

    def _saved_steps(self) -> int:
        if self.file is None:
            return 0
        recover(self.file)
        if not self.file.exists():
            return 0
        try:
            with safe_open(self.file, "pt") as saved:
                notes = saved.metadata() or {}
        except SafetensorError:
            notes = {}
        if notes.get("run") != self.run:
            raise ValueError(f"{self.file} is not from a run with this source, photos and options. Remove it first.")
        return int(notes["steps"])

    def restore(self, student: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if self.file is None or self.steps_done == 0:
            return
        # The optimizer keeps what it is given, and Windows cannot replace a file that is still mapped.
        tensors = {key: tensor.clone() for key, tensor in load_file(self.file).items()}
        student.load_state_dict({key: tensors.pop(key) for key in student.state_dict()})
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            index, name = key.split(":")
            moments.setdefault(int(index), {})[name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def save_if_due(self, student: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
        if self.file is None or time.monotonic() < self.saved_at + _SECONDS_BETWEEN_SAVES:
            return
        tensors = dict(student.state_dict())
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}:{name}": tensor for name, tensor in moments.items()}
        with staged(self.file) as draft:
            save_file(
                {key: t.contiguous() for key, t in tensors.items()}, draft, {"run": self.run, "steps": str(steps)}
            )
        self.saved_at = time.monotonic()
