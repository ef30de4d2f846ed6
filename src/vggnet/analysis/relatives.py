"""The VGG family and its relatives side by side, with their published errors on ImageNet's validation set.

GoogLeNet and ResNet-50 have branches that an `Architecture` cannot express. Their rows are cited from torchvision's
weight records, and have `"computed": false` in JSON.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from vggnet.analysis.description import Description, describe
from vggnet.analysis.text import MAC_NOTE, Report, format_si, format_table, paragraphs, wrap

SINGLE_SCALE = "Simonyan & Zisserman (arXiv 1409.1556), Table 3: dense, trained and tested at 256."
JITTERED = "The same table: dense, trained at 256 to 512, tested at 384."
RIVALS = "The same paper, Table 7: one network, as its authors tested it."
CAFFE = 'Caffe\'s wiki, "Models accuracy on ImageNet 2012 val": centre crop.'
TORCHVISION = "The whole row is cited from torchvision's IMAGENET1K_V1: centre crop."

# The name, its column in Table 1, top-1 error, top-5 error, and their source.
PUBLISHED = (
    ("alexnet", None, 0.407, 0.182, RIVALS),
    ("zfnet", None, 0.375, 0.160, RIVALS),
    ("nin", None, 0.433, 0.205, CAFFE),
    ("vgg11", "A", 0.296, 0.104, SINGLE_SCALE),
    ("vgg11_lrn", "A-LRN", 0.297, 0.105, SINGLE_SCALE),
    ("vgg13", "B", 0.287, 0.099, SINGLE_SCALE),
    ("vgg16_c", "C", 0.273, 0.088, JITTERED),
    ("vgg16", "D", 0.256, 0.081, JITTERED),
    ("vgg19", "E", 0.255, 0.080, JITTERED),
)
SOURCES = (SINGLE_SCALE, JITTERED, RIVALS, CAFFE, TORCHVISION)


class FamilyMember(NamedTuple):
    """One network's row in the table."""

    name: str
    input: tuple[int, int]
    depth: int
    parameters: int
    macs: int
    receptive_field: int | None = None
    """Of the trunk's last convolution."""
    column: str | None = None
    """Its letter in the paper's Table 1."""
    top1_error: float | None = None
    top5_error: float | None = None
    source: str | None = None
    computed: bool = True
    """False if the costs are cited too."""


# These have branches, which a stack of layers cannot express.
_cited = partial(FamilyMember, input=(224, 224), source=TORCHVISION, computed=False)
CITED = (
    _cited("GoogLeNet", depth=22, parameters=6_624_904, macs=1_498_000_000, top1_error=0.30222, top5_error=0.10470),
    _cited("ResNet-50", depth=50, parameters=25_557_032, macs=4_089_000_000, top1_error=0.23870, top5_error=0.07138),
)


@dataclass(frozen=True, repr=False)
class Family(Report):
    """What `family` returns: a row for each network."""

    members: tuple[FamilyMember, ...]

    def to_data(self) -> dict[str, Any]:
        return {"networks": [member._asdict() | {"flops": 2 * member.macs} for member in self.members]}

    def __str__(self) -> str:
        header = "network", "input", "layers", "parameters", "MACs", "field", "top-1", "top-5", ""
        notes = wrap(
            f"{MAC_NOTE} field is the last convolution's receptive field. top-1 and top-5 are published errors on "
            "ImageNet's validation set, each measured as its note says.",
            *(f"[{number}] {source}" for number, source in enumerate(SOURCES, 1)),
        )
        return paragraphs(format_table(header, *map(_row, self.members)), notes)


def family(*others: Description) -> Family:
    """Return A to E and their relatives, each for one image of its training size, and then any `others`."""
    published = (
        _member(describe(name))._replace(column=column, top1_error=top1, top5_error=top5, source=source)
        for name, column, top1, top5, source in PUBLISHED
    )
    return Family((*published, *CITED, *map(_member, others)))


def _member(sheet: Description) -> FamilyMember:
    sides = sheet.input.height, sheet.input.width
    macs = sheet.macs // sheet.batch
    return FamilyMember(sheet.title, sides, sheet.depth, sheet.parameters, macs, sheet.last_conv.receptive_field)


def _row(member: FamilyMember) -> tuple[str, ...]:
    name = f"{member.name} ({member.column})" if member.column else member.name
    name = name if len(name) <= 24 else f"{name[:21]}..."
    height, width = member.input
    size = str(height) if height == width else f"{height}x{width}"
    costs = str(member.depth), f"{member.parameters:,}", format_si(member.macs), str(member.receptive_field or "-")
    errors = ("-" if error is None else f"{error:.1%}" for error in (member.top1_error, member.top5_error))
    return name, size, *costs, *errors, f"[{SOURCES.index(member.source) + 1}]" if member.source else ""
