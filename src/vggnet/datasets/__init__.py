"""Labelled pictures as people keep them: in class folders, or beside a table."""

from vggnet.datasets.folders import Dataset, Example, from_folders, splits
from vggnet.datasets.matching import match_labels, match_val
from vggnet.datasets.tables import from_table

__all__ = ["Dataset", "Example", "from_folders", "from_table", "match_labels", "match_val", "splits"]
