"""Row-major indices."""

from torch import Tensor


def row_and_column(index: Tensor, width: int) -> tuple[Tensor, Tensor]:
    row = index // width
    return row, index - row * width  # the ONNX exporter has no remainder by a dynamic size
