"""Style transfer by optimising an image (Gatys et al., arXiv 1508.06576), from a small size up to the wanted one.

`sizes` plans the sizes and steps, `objective` holds the layers and their weights, and `lbfgs` takes the steps. A mask
or transparency weighs the terms, so the painted part has the whole style. Pools stay max-pools, as the weights were
trained with those. The defaults were chosen on VGG-16.
"""

from vggnet.style.transfer import Estimate, Interrupted, Step, StyleTransfer, stylize

__all__ = ["Estimate", "Interrupted", "Step", "StyleTransfer", "stylize"]
