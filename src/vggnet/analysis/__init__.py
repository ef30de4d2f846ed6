"""What an architecture costs and sees, from its description alone."""

from vggnet.analysis.comparison import Comparison
from vggnet.analysis.costs import Cost
from vggnet.analysis.description import Description, describe
from vggnet.analysis.explanation import Explanation
from vggnet.analysis.filters import small_filters
from vggnet.analysis.relatives import family

__all__ = ["Comparison", "Cost", "Description", "Explanation", "describe", "family", "small_filters"]
