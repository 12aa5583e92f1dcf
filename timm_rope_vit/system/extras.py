"""Say what to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

_MODULES = {
    "tools": "chardet imagecodecs imagehash jinja2 openpyxl oslex pycocotools scipy sklearn tifffile",
    "heic": "pillow_heif",
    "onnx": "onnx onnxruntime onnxscript",
    "plot": "matplotlib",
}


@contextmanager
def explained_imports() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extra = next((extra for extra, modules in _MODULES.items() if module in modules.split()), None)
        if extra is None:
            raise
        remedy = f'Run `pip install ".[{extra}]"` in your clone of timm-rope-vit.'
        raise ImportError(f"This needs {module}, which comes with the {extra} extra. {remedy}") from error
