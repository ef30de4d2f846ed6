"""Style transfer by optimising an image (Gatys et al., arXiv 1508.06576), from a small size up to the wanted one."""

from vggnet.style.transfer import Estimate, Interrupted, Step, StyleTransfer, stylize

__all__ = ["Estimate", "Interrupted", "Step", "StyleTransfer", "stylize"]
