"""Pictures for slides. Each function returns a Matplotlib figure, which `save` writes as PNG, SVG or PDF."""

from vggnet.plots.charts import costs, receptive_field
from vggnet.plots.differences import differences
from vggnet.plots.feature_maps import architecture
from vggnet.plots.gradients import effective_field
from vggnet.plots.slide import save

__all__ = ["architecture", "costs", "differences", "effective_field", "receptive_field", "save"]
