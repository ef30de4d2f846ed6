"""What keeps an optimised image natural. Left to itself, gradient descent on pixels finds fine noise."""

from math import radians

import torch
from torch import Tensor
from torch.nn import functional

from vggnet.synthesis import Parametrisation

COLOUR_AXES = (0.577, 0.577, 0.577), (0.707, 0.0, -0.707), (0.408, -0.816, 0.408)
"""Brightness, red against blue, and magenta against green, which are nearly uncorrelated in photos."""
COLOUR_SPREADS = 1.0, 0.3, 0.12
"""Roughly how much photos vary along each."""
LOGIT_EPSILON = 1e-6


class Spectrum(Parametrisation):
    """An image as Fourier coefficients of decorrelated colours (Olah et al., Feature Visualization, 2017).

    Each is scaled by its wavelength, so equal steps in all of them give the 1/f spectrum of a photo. A sigmoid keeps
    the pixels in range.
    """

    def encode(self, pixels: Tensor) -> Tensor:
        channels, height, width = pixels.shape[1:]
        self._sides = height, width
        frequencies = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
        self._wavelengths = (1 / frequencies.clamp(min=1 / max(height, width))).to(pixels)
        colours = torch.tensor(COLOUR_AXES).T * torch.tensor(COLOUR_SPREADS) if channels == 3 else torch.ones(1, 1) / 2
        self._colours = colours.to(pixels)
        planes = torch.einsum("kc,nchw->nkhw", self._colours.inverse(), pixels.logit(0.01))
        return torch.view_as_real(torch.fft.rfft2(planes, norm="ortho") / self._wavelengths).contiguous()

    def decode(self, parameters: Tensor) -> Tensor:
        planes = torch.fft.irfft2(torch.view_as_complex(parameters) * self._wavelengths, self._sides, norm="ortho")
        return torch.einsum("ck,nkhw->nchw", self._colours, planes).sigmoid()

    def project(self, parameters: Tensor) -> None:
        """Do nothing, since any coefficients stand for an image."""


def jitter(x: Tensor, generator: torch.Generator, *, shift: float, zoom: float = 0, degrees: float = 0) -> Tensor:
    """Return the images moved by up to `shift` pixels, enlarged or shrunk by up to `zoom`, and turned, at random."""
    height, width = x.shape[2:]
    dx, dy, growth, turn = torch.rand(4, generator=generator, device="cpu") * 2 - 1
    cos, sin = ((1 + zoom * growth) * part(radians(degrees) * turn) for part in (torch.cos, torch.sin))
    rows = [[cos, -sin * height / width, 2 * shift * dx / width], [sin * width / height, cos, 2 * shift * dy / height]]
    grid = functional.affine_grid(x.new_tensor([rows]), [1, 1, height, width], align_corners=False)
    return functional.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode="reflection", align_corners=False)


def roughness(x: Tensor) -> Tensor:
    """Return (N,): each image's total variation, the mean absolute difference between neighbours down and across.

    It is taken before `Spectrum`'s sigmoid, or an image could escape it by turning black or white. The absolute value
    allows edges, and is rounded off so that it has a gradient at zero.
    """
    logits = x.logit(LOGIT_EPSILON)
    down, across = ((logits.diff(dim=axis).square() + 1e-3).sqrt().sum((1, 2, 3)) for axis in (2, 3))
    return (down + across) / x[0].numel()


def glare(x: Tensor) -> Tensor:
    """Return (N,): how far each image is from grey, which rises steeply towards black and white."""
    return x.logit(LOGIT_EPSILON).square().mean((1, 2, 3))
