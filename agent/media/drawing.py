"""Draws detections on a picture, for people to look at."""

from __future__ import annotations

import colorsys
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from model_contracts.detections import Detection

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Steps of this much round the colour wheel keep neighbouring classes far apart.
_HUE_STEP = 0.618
_LEAST_LETTER = 10


def drawn(pixels: Array, detections: Sequence[Detection]) -> bytes:
    """A PNG file of [height, width, channels] from 0 to 255, with a frame, a label and a score for each detection."""
    colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    image = Image.fromarray(np.clip(colours, 0, 255).astype(np.uint8)).convert("RGB")
    pen = ImageDraw.Draw(image)
    line = max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(max(round(max(image.size) / 50), _LEAST_LETTER))
    # The best comes last, and so lies on top.
    for each in reversed(detections):
        red, green, blue = (
            round(255 * part) for part in colorsys.hsv_to_rgb(each.class_number * _HUE_STEP % 1, 0.6, 1)
        )
        colour = (red, green, blue)
        left, top, right, bottom = map(round, each.box)
        pen.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=colour, width=line)
        text = f"{' '.join(each.label.split())} {each.score:.2f}"
        _, _, width, height = pen.textbbox((line, 0), text, font)
        # Above the box, unless that is outside the picture.
        x = max(min(left, image.width - width - line), 0)
        y = top - height - line if top >= height + line else top
        pen.rectangle((x, y, x + width + line, y + height + line), fill=colour)
        pen.text((x + line, y), text, "black", font)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
