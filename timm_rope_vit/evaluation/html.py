"""The parts of an HTML page that needs no other file."""

import base64
import io
from collections.abc import Iterable
from html import escape

from PIL import Image

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 70em; margin: 2em auto; padding: 0 1em }
h1, td, figcaption { overflow-wrap: anywhere }
table { border-collapse: collapse }
th, td { padding: .2em .8em; border-bottom: 1px solid #dde1e8; text-align: right }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.scroll { max-height: 80vh; overflow: auto }
svg { max-width: 100% }
.remark { background: #fff4d6; padding: .5em .8em }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, 200px); gap: 1.2em }
figure { margin: 0; font-size: 13px }
figure img { width: 200px; height: 200px; object-fit: contain; background: #f1f3f6 }
.trio { display: grid; grid-template-columns: repeat(3, 1fr); gap: .6em; margin-bottom: 1.2em }
.trio img { width: 100%; height: auto; max-height: 60vh; object-position: left }
.swatch { display: inline-block; width: .9em; height: .9em; margin-right: .5em; border: 1px solid #888 }
"""


def page(title: str, headline: str, account: str, remarks: Iterable[str], sections: Iterable[str]) -> str:
    """`sections` are HTML, and the rest is text."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
        f"<p><b>{escape(headline)}</b> {escape(account)}</p>",
        *(f'<p class="remark">{escape(remark)}</p>' for remark in remarks),
        *sections,
    ]
    return "\n".join(parts) + "</html>\n"


def figure(image: Image.Image, name: str, caption: str, format: str = "jpeg") -> str:
    """`caption` is HTML."""
    encoded = io.BytesIO()
    image.info.clear()  # a page is passed around, and a photo's comments need not be
    image.save(encoded, format)
    source = f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{escape(name)}"><figcaption>{caption}</figcaption></figure>'
