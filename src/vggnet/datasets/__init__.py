"""Labelled images as people keep them: in class folders, or beside a table or files of boxes.

`layout` makes a `Dataset` of class folders. `label_files` makes one of files in any of the `formats`, whose `records`
`annotations` matches with the images. Both take class names from `labels`, and splits from `split_rules`.
"""

from vggnet.datasets.dataset import Annotation, Dataset, Example
from vggnet.datasets.label_files import from_labels, has_boxes
from vggnet.datasets.labels import are_among, class_counts, match_labels
from vggnet.datasets.layout import from_folders, outside, splits
from vggnet.datasets.parts import training_parts

__all__ = [
    "Annotation",
    "Dataset",
    "Example",
    "are_among",
    "class_counts",
    "from_folders",
    "from_labels",
    "has_boxes",
    "match_labels",
    "outside",
    "splits",
    "training_parts",
]
