"""Plots for slides. All but `boxes` are Matplotlib figures, which `save` writes as PNG, SVG or PDF.

Characters that the font lacks are escaped; `font.family` in `matplotlibrc` chooses another font.
"""

from vggnet.plots.networks import architecture, costs, receptive_field
from vggnet.plots.overlays import boxes, differences, effective_field, heat_maps
from vggnet.plots.slide import save

__all__ = ["architecture", "boxes", "costs", "differences", "effective_field", "heat_maps", "receptive_field", "save"]
