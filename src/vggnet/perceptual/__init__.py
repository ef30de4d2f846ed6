"""Perceptual losses: distances between pictures in a network's features."""

from vggnet.perceptual.losses import DISTS, LPIPS, PerceptualLoss

__all__ = ["DISTS", "LPIPS", "PerceptualLoss"]
