"""`vggnet.describe`, the description that it returns, and that description's tables."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, Unpack

from vggnet.analysis.comparison import Comparison
from vggnet.analysis.costs import DTYPE_BYTES, Cost, CostSheet
from vggnet.analysis.explanation import Explanation
from vggnet.analysis.text import (
    MAC_NOTE,
    RULE,
    Report,
    format_bytes,
    format_si,
    format_table,
    paragraphs,
    share,
    wrap,
)
from vggnet.architecture import Architecture, BranchedConv, Conv, Dropout, Layer, ReLU, Shape, Window, resolve
from vggnet.architecture.geometry import smallest_input, smallest_sides
from vggnet.architecture.layers import require_whole
from vggnet.architecture.variation import Changes
from vggnet.errors import VGGError
from vggnet.utils.files import WEIGHT_FORMATS
from vggnet.utils.text import format_count

if TYPE_CHECKING:
    from vggnet.weights import HoldsModel

type Subject = str | os.PathLike[str] | Architecture | HoldsModel

MEMORY_HEADER = ("weights", "inference", "training")


class Description(CostSheet, Report):
    """An architecture's costs. Print it for the tables, or index it by a layer's name.

    `create` builds its `architecture`.
    """

    def against(self, other: Subject | Description, *, size: int | Sequence[int] | None = None) -> Comparison:
        """Return what changes from `other` to this. Unless it is a description, `other` is measured as this was.

        If this one is at its training size, so is `other`, unless `size` is given.
        """
        if not isinstance(other, Description):
            if size is None and self.input[1:] != self.architecture.input_shape[1:]:
                size = self.input[1:]
            other = describe(other, size=size, batch=self.batch, dtype=self.dtype, head=bool(self.architecture.head))
        return Comparison(self, other)

    def explain(self, layer: str) -> Explanation:
        """Return the formulas behind one layer's figures, with its own numbers."""
        return Explanation(self, layer)

    def table(self, *, memory: bool = False) -> str:
        """Return the text that `print` gives. With `memory`, the layers' rows show memory in place of compute."""
        if memory:
            layers = _layer_table(self, ("output", "its size", *MEMORY_HEADER), _output_and_memory_cells)
        else:
            layers = _layer_table(self, ("output", "parameters", "MACs", "FLOPs", "stride", "field "), _compute_cells)
        key = wrap(
            f"{MAC_NOTE} A MB is 1,000,000 bytes.",
            "" if memory else "stride and field (receptive field) are in input pixels; * covers the input.",
            "d after a window is its dilation." if any(map(_is_dilated, self.architecture.layers)) else "",
            "inference: the most activations held at once. training: those kept for the backward pass. "
            "ReLU and dropout count with the layer before.",
        )
        return paragraphs(wrap(f"{self.title} at {self.setting}"), layers, _block_table(self), _summary(self), key)

    def __str__(self) -> str:
        return self.table()


def describe(
    model: Subject = "vgg16",
    *,
    size: int | Sequence[int] | None = None,
    batch: int = 1,
    dtype: object = "float32",
    train_size: int | None = None,
    **changes: Unpack[Changes],
) -> Description:
    """Count a model's parameters, compute and memory without running it.

    `model` is a name, an architecture file, a saved model or a network.

    `size` is the input's side, or its height and width; it leaves the layers alone. `train_size` is `create`'s `size`,
    to which fc6 is fitted. The other changes are `create`'s too. `batch` multiplies compute and activations, and
    `dtype` applies to weights and activations. A network is described as it is now, with any replaced layer.

    >>> describe("vgg19").against("vgg16").changes["parameters"].difference
    5309696
    """
    variation: dict[str, Any] = {**changes} if train_size is None else {**changes, "size": train_size}
    architecture = resolve(_without_weights(model), **variation)
    require_whole("batch", batch)
    number_type = str(dtype).removeprefix("torch.")
    if number_type not in DTYPE_BYTES:
        raise VGGError(f"{dtype} is not a number type: choose from {', '.join(DTYPE_BYTES)}")
    shape = _input_shape(architecture, size)
    return Description(architecture, _title(architecture, variation), shape, batch, number_type)


def _without_weights(model: Subject) -> str | os.PathLike[str] | Architecture:
    """Return what `resolve` takes: of a saved model or a network, only its architecture."""
    if isinstance(model, Architecture):
        return model
    if isinstance(model, str | os.PathLike) and not _holds_weights(Path(model).expanduser()):
        return model
    from vggnet.weights import open_architecture  # NumPy is slow to import, and only weights need it

    return open_architecture(model)


def _holds_weights(path: Path) -> bool:
    """Return whether a file is to be read as weights: it has their extension, or is not text."""
    suffix = path.suffix.lower()
    if suffix in (".json", *WEIGHT_FORMATS) or not (path.is_file() and os.access(path, os.R_OK)):
        return suffix in WEIGHT_FORMATS
    with path.open("rb") as file:
        return b"\0" in file.read(512)


def _input_shape(architecture: Architecture, size: int | Sequence[int] | None) -> Shape:
    """Return the shape that `size` means, or refuse one that is too small."""
    side: Any = architecture.input_shape[1:] if size is None else size
    sides = side if isinstance(side, tuple | list) and len(side) == 2 else (side, side)
    for side in sides:
        require_whole("size", side)
    shape = Shape(architecture.in_channels, *sides)
    try:
        architecture.check_input(shape, architecture.layers)
    except VGGError as error:
        trunk_fits = min(sides) >= smallest_input(architecture.trunk_layers)
        hint = "; fit the head to it with --train-size, or leave it out with --trunk" if trunk_fits else ""
        if trunk_fits and architecture.image_width:  # whose training size cannot change
            hint = "; leave the head out with --trunk"
        raise VGGError(f"{error}{hint}") from error
    return shape


def _title(architecture: Architecture, variation: Mapping[str, Any]) -> str:
    """Return the architecture's name with the changes that it does not show, as in `vgg16 (width 0.5, trunk)`."""
    changes = []
    for option, value in variation.items():
        if option == "blocks":
            changes.append(f"blocks {','.join(map(str, value))}")
        elif option not in ("batch_norm", "fused", "head"):
            changes.append(f"{'train size' if option == 'size' else option} {value}")
    if not variation.get("head", True):
        changes.append("trunk")
    return f"{architecture.name} ({', '.join(changes)})" if changes else architecture.name


def _layer_table(sheet: CostSheet, header: Sequence[str], cells: Callable[[Cost], Sequence[str]]) -> str:
    """Return a row of `cells` for each layer and for the total, with a blank row between blocks."""
    block_starts = {layers[0].name for layers in (*sheet.architecture.blocks, sheet.architecture.head) if layers}
    rows: list[Sequence[str]] = []
    for cost in sheet.grouped(ReLU, Dropout):
        if rows and cost.name in block_starts:
            rows.append([""] * (len(header) + 2))
        rows.append([cost.name, _window_cell(sheet.layer(cost.name)), *cells(cost)])
    return format_table(["layer", "", *header], *rows, RULE, ["total", "", *cells(sheet.total)], text_columns=2)


def _window_cell(layer: Layer) -> str:
    branches = "+" if isinstance(layer, BranchedConv) else ""
    dilation = f" d{layer.dilation}" if _is_dilated(layer) else ""
    return "{}x{}".format(*layer.kernel_shape) + branches + dilation if isinstance(layer, Window) else ""


def _is_dilated(layer: Layer) -> TypeGuard[Conv]:
    return isinstance(layer, Conv) and layer.dilation > 1


def _compute_cells(cost: Cost) -> Sequence[str]:
    counts = f"{cost.parameters:,}", f"{cost.macs:,}", format_si(cost.flops)
    field = f"{cost.receptive_field}{'*' if cost.covers_input else ' '}"
    return str(cost.output), *(count if count != "0" else "-" for count in counts), str(cost.stride), field


def _memory_cells(cost: Cost) -> Sequence[str]:
    sizes = cost.weight_bytes, cost.inference_bytes, cost.training_bytes
    return [format_bytes(size) if size else "-" for size in sizes]


def _output_and_memory_cells(cost: Cost) -> Sequence[str]:
    return str(cost.output), format_bytes(cost.output_bytes), *_memory_cells(cost)


def _block_table(sheet: CostSheet) -> str:
    """Return a row for each block, and then for the trunk, the head and the total."""

    def row(cost: Cost) -> Sequence[str]:
        parameters = f"{cost.parameters:,}", _percent(cost.parameters, sheet.parameters)
        compute = format_si(cost.macs), _percent(cost.macs, sheet.macs), format_si(cost.flops)
        return cost.name, *parameters, *compute, *_memory_cells(cost)

    parts = (sheet.trunk, sheet.head, sheet.total) if sheet.architecture.head else (sheet.total,)
    header = "part", "parameters", "share", "MACs", "share", "FLOPs", *MEMORY_HEADER
    return format_table(header, *map(row, sheet.blocks), RULE, *map(row, parts))


def _percent(part: int, whole: int) -> str:
    return "100%" if part == whole > 0 else f"{share(part, whole):.2%}"


def _summary(sheet: CostSheet) -> str:
    """Return the sentences under the tables: the depth, the smallest input, the last field and the fused form."""
    (height, width), trunk_side = smallest_sides(sheet.architecture.layers), sheet.smallest_trunk_input
    for_trunk = f", or {trunk_side}x{trunk_side} for the trunk" if trunk_side != max(height, width) else ""
    notes = [f"{format_count(sheet.depth, 'weight layer')}. The smallest input is {height}x{width}{for_trunk}."]
    if (conv := sheet.last_conv).macs:
        coverage = "it covers the input" if conv.covers_input else "less than the input"
        notes.append(f"The last convolution, {conv.name}, sees {conv.receptive_field} pixels across: {coverage}.")
    if sheet.architecture.has_branches:
        counts = f"{sheet.fused.parameters:,} parameters and {sheet.fused.macs:,} MACs"
        notes.append(f"This is the training form, with branches (+). Fused for inference, it has {counts}.")
    return wrap(*notes)
