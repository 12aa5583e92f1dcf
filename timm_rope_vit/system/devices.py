"""Where a model runs, and in which precision."""

import torch

Device = str | torch.device | None
PRECISIONS = ("auto", "bf16", "float32")


def usable_device(name: Device) -> torch.device:
    """None is the machine's GPU, if it has one."""
    name = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.zeros((), device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:  # which one depends on the device
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"device={str(name)!r} cannot be used here ({reason}). Try device='cpu'.") from error


def uses_bf16(device: torch.device, precision: str) -> bool:
    """By default only where the hardware has instructions for it, since emulation is far slower than float32."""
    if precision not in PRECISIONS:
        raise ValueError(f"`precision` must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bf16()


@torch.compiler.assume_constant_result
def cpu_has_bf16() -> bool:
    """Older releases of torch do not say, which counts as no."""
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return capabilities.get("avx512_bf16", False)  # every CPU with AMX has this too
