"""The family and its relatives side by side, with their published errors on ImageNet's validation set."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vggnet.analysis.description import Description, describe
from vggnet.analysis.tables import UNITS
from vggnet.analysis.text import Report, brief, notes, paragraphs, table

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


class Member(NamedTuple):
    name: str
    input: tuple[int, int]
    depth: int
    parameters: int
    macs: int
    receptive_field: int | None = None
    """Of the trunk's last convolution."""
    column: str | None = None
    top1_error: float | None = None
    top5_error: float | None = None
    source: str | None = None
    computed: bool = True


# These have branches, which a stack of layers cannot express.
CITED = tuple(
    Member(name, (224, 224), depth, parameters, macs, None, None, top1, top5, TORCHVISION, computed=False)
    for name, depth, parameters, macs, top1, top5 in (
        ("GoogLeNet", 22, 6_624_904, 1_498_000_000, 0.30222, 0.10470),
        ("ResNet-50", 50, 25_557_032, 4_089_000_000, 0.23870, 0.07138),
    )
)


@dataclass(frozen=True, repr=False)
class Family(Report):
    members: tuple[Member, ...]

    def to_data(self) -> dict[str, Any]:
        return {"networks": [member._asdict() | {"flops": 2 * member.macs} for member in self.members]}

    def __str__(self) -> str:
        header = "network", "input", "layers", "parameters", "MACs", "field", "top-1", "top-5", ""
        return paragraphs(
            table(header, *map(_row, self.members)),
            notes(
                f"{UNITS} field is the last convolution's receptive field. top-1 and top-5 are published errors on "
                "ImageNet's validation set, each measured as its note says.",
                *(f"[{number}] {source}" for number, source in enumerate(SOURCES, 1)),
            ),
        )


def family(*others: Description) -> Family:
    """A to E and their relatives, each for one picture of its training size, and then any `others`."""
    known = (
        _member(describe(name))._replace(column=column, top1_error=top1, top5_error=top5, source=source)
        for name, column, top1, top5, source in PUBLISHED
    )
    return Family((*known, *CITED, *map(_member, others)))


def _member(sheet: Description) -> Member:
    sides, macs = (sheet.input.height, sheet.input.width), sheet.macs // sheet.batch
    return Member(sheet.title, sides, sheet.depth, sheet.parameters, macs, sheet.last_conv.receptive_field)


def _row(member: Member) -> tuple[str, ...]:
    name = f"{member.name} ({member.column})" if member.column else member.name
    return (
        name if len(name) <= 24 else f"{name[:21]}...",
        "x".join(map(str, dict.fromkeys(member.input))),
        *(str(member.depth), f"{member.parameters:,}", brief(member.macs), str(member.receptive_field or "-")),
        *("-" if error is None else f"{error:.1%}" for error in (member.top1_error, member.top5_error)),
        f"[{SOURCES.index(member.source) + 1}]" if member.source else "",
    )
