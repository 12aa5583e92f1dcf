"""Video Swin as torchvision saves it."""

import math
import re

from ..layers.saved_sizes import size_buffer
from .format import Format, State, Target
from .tensors import DERIVED, TABLE


def video_swin(state: State, target: Target) -> State:
    """Number the stages, lay out the tables, and record each layer's window."""
    state = {re.sub(r"^features\.(\d+)", _stage, key): tensor for key, tensor in state.items()}
    for key in [key for key in state if key.endswith(TABLE)]:
        attn, rows = key.removesuffix(f".{TABLE}"), state.pop(key)  # (offsets, heads)
        windows, stage = target.args["window_size"], int(key.split(".")[1])
        if stage >= len(windows):
            continue  # the check of the keys reports a stage too many
        offsets = [2 * side - 1 for side in windows[stage]]
        if len(rows) != math.prod(offsets):
            raise ValueError(
                f"This Video Swin's bias tables do not fit window_size={windows[stage]}. Pass the window that it "
                "was trained with, which is (8, 7, 7) for torchvision's weights."
            )
        state[f"{attn}.rel_bias.table"] = rows.t().unflatten(1, offsets)
        state[f"{attn}.window"] = size_buffer(windows[stage])
    return state


def _stage(match: re.Match[str]) -> str:
    """torchvision lists stages and merging layers by turns. Our merging opens the next stage."""
    stage, is_merging = divmod(int(match[1]), 2)
    return f"layers.{stage + 1}.downsample" if is_merging else f"layers.{stage}.blocks"


_KEYS = {DERIVED: None, r"\.mlp\.0\.": ".mlp.fc1.", r"\.mlp\.3\.": ".mlp.fc2.", r"^head\.": "head.fc."}

VIDEO_SWIN = Format("torchvision's Video Swin", "swin", rf"features\.0\.0\.attn\.{TABLE}", video_swin, _KEYS)
