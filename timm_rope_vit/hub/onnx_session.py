"""Open an ONNX file with the optional packages."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any


def check_onnx_packages() -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise RuntimeError(f"The ONNX format needs {' and '.join(missing)}. Install the extra timm-rope-vit[onnx].")


def open_session(file: Path) -> Any:
    check_onnx_packages()
    import onnxruntime

    try:
        return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise ValueError(f"onnxruntime cannot load {file} ({error}). Export the model again.") from error
