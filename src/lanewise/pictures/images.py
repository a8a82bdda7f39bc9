"""A drawing as SVG and as PNG."""

from __future__ import annotations

import io
import warnings
from functools import lru_cache
from html import escape
from pathlib import Path

import numpy as np

from lanewise.specs.errors import InputError

from .drawing import Drawing, Font
from .model import PAPER

FONTS = "'DejaVu Sans Mono',Menlo,Consolas,'Liberation Mono',monospace"
MAX_PIXELS = 1 << 26
MAX_SIDE = (1 << 15) - 1
SHARP_PIXELS = 1 << 22  # a drawing up to this size gets two pixels to the unit
_ANCHORS = {"start": 0, "middle": 0.5, "end": 1}


def svg(drawing: Drawing) -> str:
    """Styles are attributes: a style sheet would leak into the notebook's page."""
    width, height = drawing.width, drawing.height
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="{FONTS}">',
        f"<title>{escape(drawing.title)}</title>",
        f'<rect width="{width}" height="{height}" fill="{PAPER}"/>',
    ]
    for fill, boxes in drawing.boxes.items():
        outline = "".join(f"M{x} {y}h{w}v{h}h{-w}z" for x, y, w, h in boxes)
        parts.append(f'<path fill="{fill}" d="{outline}"/>')
    for (thickness, colour), rules in drawing.rules.items():
        outline = "".join(f"M{x} {y}l{w} {h}" for x, y, w, h in rules)
        parts.append(f'<path stroke="{colour}" stroke-width="{thickness}" stroke-linecap="square" d="{outline}"/>')
    for font, texts in drawing.texts.items():
        weight = "bold" if font.bold else "normal"
        parts.append(
            f'<g font-size="{font.size}" font-weight="{weight}" fill="{font.colour}" text-anchor="{font.anchor}">'
        )
        parts.append("".join(f'<text x="{x:.0f}" y="{y:g}">{escape(text)}</text>' for x, y, text in texts if text))
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def png(drawing: Drawing) -> bytes:
    """Painted straight into an array, with each character rendered once: a figure's artists take far longer."""
    from matplotlib.image import imsave

    area = drawing.width * drawing.height
    if area > MAX_PIXELS or max(drawing.width, drawing.height) > MAX_SIDE:
        raise InputError(f"a PNG of {drawing.width} × {drawing.height} pixels is too large; save it as .svg")
    scale = 2 if area <= SHARP_PIXELS else 1
    canvas = np.full((drawing.height * scale, drawing.width * scale, 3), _rgb(PAPER), np.uint8)

    def paint(x: float, y: float, width: float, height: float, spread: int, colour: list[int]) -> None:
        left, top = round(x * scale) - spread // 2, round(y * scale) - spread // 2
        canvas[top : top + round(height * scale) + spread, left : left + round(width * scale) + spread] = colour

    for fill, boxes in drawing.boxes.items():
        for box in boxes:
            paint(*box, 0, _rgb(fill))
    for (thickness, colour), rules in drawing.rules.items():
        for rule in rules:
            paint(*rule, int(thickness * scale + 0.7), _rgb(colour))
    for font, texts in drawing.texts.items():
        stencils = {text: _stencil(text, font, scale) for text in {text for _, _, text in texts if text}}
        ink = np.array(_rgb(font.colour))
        for x, y, text in texts:
            if text:
                left = round((x - font.width(len(text)) * _ANCHORS[font.anchor]) * scale)
                top, stencil = round((y - font.size) * scale), stencils[text]
                under = canvas[top : top + stencil.shape[0], left : left + stencil.shape[1]]
                cover = stencil[: under.shape[0], : under.shape[1]]
                under[:] = under + (ink - under) * cover
    file = io.BytesIO()
    imsave(file, canvas, format="png", origin="upper", metadata={"Software": None})  # type: ignore[dict-item]
    return file.getvalue()


def _rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour[1:]))


def _stencil(text: str, font: Font, scale: int) -> np.ndarray:
    """How much of each pixel the text covers, as (rows, columns, 1), with its baseline one font size down."""
    size = font.size * scale
    glyphs = [_glyph(character, size, font.bold) for character in text]
    starts = [round(font.width(position) * scale) for position in range(len(text))]
    stencil = np.zeros((len(glyphs[0]), starts[-1] + size, 1), np.float32)
    for start, glyph in zip(starts, glyphs, strict=True):
        stencil[:, start : start + size] += glyph
    return np.minimum(stencil, 1)


@lru_cache(maxsize=4096)
def _glyph(character: str, size: int, bold: bool) -> np.ndarray:
    from matplotlib import get_data_path
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.font_manager import FontProperties

    file = Path(get_data_path(), "fonts", "ttf", f"DejaVuSansMono{'-Bold' * bold}.ttf")
    renderer = RendererAgg(size, size * 4 // 3, 72)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        renderer.draw_text(
            renderer.new_gc(), 0, size, character, FontProperties(fname=file, size=size), 0, ismath=False
        )
    return np.asarray(renderer.buffer_rgba())[..., 3:] / np.float32(255)
