"""Perceptual losses: distances between pictures in a network's features."""

from vggnet.perceptual.losses import DISTS, LPIPS, PerceptualLoss
from vggnet.perceptual.terms import Features

__all__ = ["DISTS", "LPIPS", "Features", "PerceptualLoss"]
