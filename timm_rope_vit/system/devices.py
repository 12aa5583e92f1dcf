"""Check the device that a user named."""

import torch


def usable_device(name: str | torch.device | None) -> torch.device:
    """None is the machine's accelerator, if it has one."""
    name = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.zeros((), device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:  # which one depends on the device
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"--device {name} cannot be used here ({reason}). Try --device cpu.") from error
