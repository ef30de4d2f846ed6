"""What a network gets of an RGB image: its three colours, or its brightness."""

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Architecture
from vggnet.errors import VGGError

IMAGE_CHANNELS = 1, 3
LUMA = 0.299, 0.587, 0.114
"""The shares of red, green and blue in grey, by ITU-R BT.601."""


def check_channels(architecture: Architecture) -> None:
    """Refuse a network whose input cannot come from an image."""
    if architecture.in_channels not in IMAGE_CHANNELS:
        raise VGGError(
            f"this {architecture.name} takes {architecture.in_channels} channels, and an image gives 3, or 1 as grey: "
            "call the network from vggnet.load on your own tensors"
        )


def with_channels(pixels: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
    """Return (..., 3) RGB as it is or, for a `count` of 1, as the (..., 1) grey of Pillow's `convert("L")`.

    >>> with_channels(np.uint8([[255, 0, 0], [7, 7, 7]]), 1).tolist()
    [[76], [7]]
    """
    if count != 1:
        return pixels
    shares = np.round(np.multiply(LUMA, 1 << 16)).astype(np.uint32)  # in fixed point, which rounds as Pillow does
    grey: NDArray[np.uint8] = ((pixels @ shares + (1 << 15)) >> 16).astype(np.uint8)
    return grey[..., None]
