"""A drawing as SVG and as PNG."""

from __future__ import annotations

import io
from html import escape
from pathlib import Path

from lanewise.specs.errors import InputError

from .drawing import Drawing
from .model import PAPER

FONTS = "'DejaVu Sans Mono',Menlo,Consolas,'Liberation Mono',monospace"
MAX_PIXELS = 1 << 26
MAX_SIDE = (1 << 15) - 1
SHARP_PIXELS = 1 << 22  # a drawing up to this size gets two pixels to the unit
_ANCHORS = {"start": "ls", "middle": "ms", "end": "rs"}  # SVG's, as Pillow's on the baseline
# DejaVu Sans Mono, under the licence beside it. A machine may have no fonts, and Pillow's own is not monospaced.
_FONT_FOLDER = Path(__file__).with_name("fonts")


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
    from PIL import Image, ImageDraw, ImageFont

    area = drawing.width * drawing.height
    if area > MAX_PIXELS or max(drawing.width, drawing.height) > MAX_SIDE:
        raise InputError(f"a PNG of {drawing.width} × {drawing.height} pixels is too large; save it as .svg")
    scale = 2 if area <= SHARP_PIXELS else 1
    image = Image.new("RGB", (drawing.width * scale, drawing.height * scale), PAPER)
    pen = ImageDraw.Draw(image)

    def paint(x: float, y: float, width: float, height: float, spread: int, colour: str) -> None:
        """A rule is a rectangle too, widened by `spread` pixels, so that its ends are square."""
        left, top = round(x * scale) - spread // 2, round(y * scale) - spread // 2
        right, bottom = left + round(width * scale) + spread, top + round(height * scale) + spread
        pen.rectangle((left, top, right - 1, bottom - 1), colour)

    for fill, boxes in drawing.boxes.items():
        for box in boxes:
            paint(*box, 0, fill)
    for (thickness, colour), rules in drawing.rules.items():
        for rule in rules:
            paint(*rule, int(thickness * scale + 0.7), colour)
    for font, texts in drawing.texts.items():
        path = _FONT_FOLDER / f"DejaVuSansMono{'-Bold' * font.bold}.ttf"
        face = ImageFont.truetype(path, font.size * scale, layout_engine=ImageFont.Layout.BASIC)
        for x, y, text in texts:
            pen.text((round(x * scale), round(y * scale)), text, font.colour, face, _ANCHORS[font.anchor])
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
