"""One layer's formulas, worked with its own numbers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vggnet.analysis.costs import CostSheet
from vggnet.analysis.text import Report, paragraphs, wrap
from vggnet.architecture import BatchNorm, BranchedConv, Conv, GlobalPool, Layer, Pool, Window
from vggnet.architecture.layers import KIND_NAMES, is_oblong

BRANCHES_NOTE = (
    " Its other branches are as many filters of 1x1, and the input itself if that has the output's shape."
    " Each branch has a scale and a shift in its batch norm, and no bias."
)


class Formula(NamedTuple):
    """How one quantity is worked out."""

    quantity: str
    symbols: str
    """The formula in words or, where there is no arithmetic, the reason for the value."""
    numbers: str
    """The same with the layer's numbers, or nothing where there is no arithmetic."""
    value: int

    def __str__(self) -> str:
        steps = [self.symbols, self.numbers, f"{self.value:,}"] if self.numbers else [f"{self.value:,}, {self.symbols}"]
        return wrap(self.quantity, *(f"  = {step}" for step in steps))


class Explanation(Report):
    """The `formulas` for one layer's output size, parameters, compute and receptive field."""

    def __init__(self, sheet: CostSheet, name: str) -> None:
        self._sheet = sheet
        self.layer = sheet.layer(name)
        self._before, self._cost = sheet.before(name), sheet[name]
        self.formulas = (*self._output(), self._parameters(), *self._compute(), *self._field())

    def to_data(self) -> dict[str, Any]:
        formulas = [formula._asdict() for formula in self.formulas]
        return self._cost.to_data() | {"input": list(self._before.output), "formulas": formulas}

    def __str__(self) -> str:
        cost = self._cost
        heading = wrap(
            f"{cost.name} of {self._sheet.title} at {self._sheet.setting}",
            _in_words(self.layer),
            f"It takes {self._before.output} from {self._before.name} and gives {cost.output}.",
        )
        covers = "covers" if cost.covers_input else "does not cover"
        note = f"One output depends on {cost.receptive_field}x{cost.receptive_field} pixels, which {covers} the input."
        if any(map(is_oblong, self._sheet.architecture.up_to(cost.name))):
            note = f"One output depends on {cost.receptive_field} pixels along the longer side of its oblong field."
        return paragraphs(heading, *map(str, self.formulas), wrap(note))

    def _output(self) -> Iterator[Formula]:
        layer = self.layer
        input, output = self._before.output, self._cost.output
        axes = {"side": 1} if input.height == input.width and not is_oblong(layer) else {"height": 1, "width": 2}
        for name, axis in axes.items():
            if not isinstance(layer, Window):
                why = "since it pools the whole map" if isinstance(layer, GlobalPool) else "the same as its input's"
                yield Formula(f"output {name}", why, "", output[axis])
                continue
            rounds_up = isinstance(layer, Pool) and layer.round_up
            rounding = "ceil" if rounds_up else "floor"
            symbols, numbers = _room(layer, layer.kernel_shape[axis - 1])
            symbols = f"{rounding}(({name} + {symbols}) / stride) + 1"
            numbers = f"{rounding}(({input[axis]} + {numbers}) / {layer.stride}) + 1"
            if (
                rounds_up
                and output[axis] * layer.stride < input[axis] + 2 * layer.padding - layer.kernel + layer.stride
            ):
                symbols, numbers = f"{symbols} - a window past the edge", f"{numbers} - 1"
            yield Formula(f"output {name}", symbols, numbers, output[axis])

    def _parameters(self) -> Formula:
        layer, count = self.layer, self._cost.parameters
        if isinstance(layer, Conv):
            symbols, numbers = self._filter_size(layer)
            if isinstance(layer, BranchedConv):
                symbols += " + 2 * branches"
                numbers += f" + 2 * {len(layer.branches(self._before.output.channels))}"
            elif layer.bias:
                symbols, numbers = f"{symbols} + 1 bias", f"{numbers} + 1"
            return Formula("parameters", f"({symbols}) * filters", f"({numbers}) * {layer.channels}", count)
        if isinstance(layer, BatchNorm):
            return Formula("parameters", "(1 scale + 1 shift) * channels", f"2 * {self._cost.output.channels}", count)
        return Formula("parameters", "since it learns nothing", "", count)

    def _compute(self) -> Iterator[Formula]:
        if isinstance(self.layer, Conv):
            symbols, numbers = self._filter_size(self.layer)
            symbols += " * filters * positions"
            numbers += " * {} * ({} * {})".format(*self._cost.output)
            if self._sheet.batch > 1:
                symbols, numbers = f"{symbols} * batch", f"{numbers} * {self._sheet.batch}"
            yield Formula("multiply-accumulates (MACs)", symbols, numbers, self._cost.macs)
            yield Formula("FLOPs", "2 * MACs", f"2 * {self._cost.macs:,}", self._cost.flops)

    def _field(self) -> Iterator[Formula]:
        before, cost = self._before, self._cost
        kernel, stride = self.layer.window_on(before.output)[:2]
        symbols, numbers = "(kernel - 1)", f"({kernel} - 1)"
        if isinstance(self.layer, Conv) and self.layer.dilation > 1:
            symbols, numbers = _dilated_reach(self.layer)
        symbols = f"field so far + {symbols} * stride so far"
        numbers = f"{before.receptive_field} + {numbers} * {before.stride}"
        yield Formula("receptive field", symbols, numbers, cost.receptive_field)
        yield Formula("stride in input pixels", "stride so far * stride", f"{before.stride} * {stride}", cost.stride)

    def _filter_size(self, conv: Conv) -> tuple[str, str]:
        """Return the number of weights in one filter, in symbols and in numbers."""
        taps = "({0} * {0} + 1)" if isinstance(conv, BranchedConv) else "{0} * {1}"
        symbols = f"{taps.format('kernel', 'kernel width' if is_oblong(conv) else 'kernel')} * input channels"
        numbers = f"{taps.format(*conv.kernel_shape)} * {self._before.output.channels}"
        return (f"{symbols} / groups", f"{numbers} / {conv.groups}") if conv.groups > 1 else (symbols, numbers)


def _room(layer: Window, kernel: int) -> tuple[str, str]:
    """Return the padding less the window's extent along an axis with this `kernel`, in symbols and in numbers."""
    symbols, numbers = "2 * padding", f"2 * {layer.padding}"
    if isinstance(layer, Conv) and layer.extra_padding:
        symbols, numbers = f"{symbols} + extra", f"{numbers} + {layer.extra_padding}"
    if isinstance(layer, Conv) and layer.dilation > 1:
        reach_symbols, reach_numbers = _dilated_reach(layer)
        return f"{symbols} - {reach_symbols} - 1", f"{numbers} - {reach_numbers} - 1"
    return f"{symbols} - kernel", f"{numbers} - {kernel}"


def _dilated_reach(conv: Conv) -> tuple[str, str]:
    """Return the distance from a filter's first input to its last, in symbols and in numbers."""
    return "(kernel - 1) * dilation", f"({conv.kernel} - 1) * {conv.dilation}"


def _in_words(layer: Layer) -> str:
    """Return a sentence or two on the layer's kind and window."""
    kind = f"Kind: {KIND_NAMES[type(layer)]}"
    if isinstance(layer, GlobalPool):
        return f"{kind}, whose kernel is the whole map."
    if not isinstance(layer, Window):
        return f"{kind}, which works on each position by itself."
    rows, columns = layer.kernel_shape
    window = f"{rows}x{columns}, stride {layer.stride}, padding {layer.padding}"
    if isinstance(layer, Conv):
        details = (
            f" and {layer.extra_padding} extra at the right and the bottom" if layer.extra_padding else "",
            f", padding mode {layer.padding_mode}" if layer.padding_mode != "zeros" else "",
            f", dilation {layer.dilation}" if layer.dilation > 1 else "",
            f", in {layer.groups} groups" if layer.groups > 1 else "",
            "" if layer.bias else ", with no bias",
        )
        branches = BRANCHES_NOTE if isinstance(layer, BranchedConv) else ""
        return f"{kind}, with {layer.channels} filters of {window}{''.join(details)}.{branches}"
    return f"{kind}, with a window of {window}."
