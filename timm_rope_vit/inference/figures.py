"""Draw with matplotlib, which is optional."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise RuntimeError("Drawing needs matplotlib. Run `pip install matplotlib`.") from error
    return Figure(figsize=(width, height), layout="constrained")
