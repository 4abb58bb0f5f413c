"""The demo's picture: one frame of the stock video, of the patched one, and of their difference."""

from __future__ import annotations

from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

_LEAST_WIDTH, _CAPTION_HEIGHT, _GAP = 320, 24, 8  # pixels


def save_picture(stock: Tensor, patched: Tensor, file: Path) -> None:
    """The videos are [batch, 3, frames, height, width], from -1 to 1.

    It shows the first item's frame that differs most, or the middle one. The largest difference is drawn as white.
    """
    difference = (stock[0].float() - patched[0].float()).abs().nan_to_num()
    largest = difference.amax((0, 2, 3))
    most = float(largest.max())
    frame = int(largest.argmax()) if most else len(largest) // 2
    panels = {
        f"stock, frame {frame + 1} of {len(largest)}": (stock[0, :, frame].float() + 1) / 2,
        "patched": (patched[0, :, frame].float() + 1) / 2,
        f"difference: white is {most:.2g}" if most else "difference: none": difference[:, frame] / (most or 1),
    }
    zoom = max(1, _LEAST_WIDTH // stock.shape[-1])
    height, width = (zoom * size for size in stock.shape[-2:])
    picture = Image.new("RGB", (len(panels) * (width + _GAP) - _GAP, _CAPTION_HEIGHT + height), "white")
    for place, (caption, panel) in enumerate(panels.items()):
        pixels = (255 * panel.clamp(0, 1)).round().to("cpu", torch.uint8).permute(1, 2, 0).numpy()
        left = place * (width + _GAP)
        picture.paste(
            Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, _CAPTION_HEIGHT)
        )
        ImageDraw.Draw(picture).text((left + 4, 4), caption, "black", font_size=14)
    picture.save(file, "PNG")
