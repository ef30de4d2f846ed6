"""What changes from one architecture to another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vggnet.analysis.sheet import Sheet
from vggnet.analysis.tables import UNITS
from vggnet.analysis.text import Report, brief, memory, notes, paragraphs, share, table
from vggnet.architecture import Dropout, ReLU


class Change(NamedTuple):
    before: int
    after: int

    @property
    def difference(self) -> int:
        return self.after - self.before

    @property
    def fraction(self) -> float | None:
        """The difference as a part of the figure before, unless that is zero."""
        return self.difference / self.before if self.before else None

    def to_data(self) -> dict[str, Any]:
        return self._asdict() | {"difference": self.difference, "fraction": self.fraction}


class Gain(NamedTuple):
    """Of one layer."""

    parameters: int
    macs: int


class Figure(NamedTuple):
    label: str
    of: Callable[[Sheet], int]
    spelt: Callable[[int], str] = "{:,}".format


FIGURES = {
    "depth": Figure("weight layers", lambda sheet: sheet.depth),
    "parameters": Figure("parameters", lambda sheet: sheet.parameters),
    "trunk_parameters": Figure("  trunk", lambda sheet: sheet.trunk.parameters),
    "head_parameters": Figure("  head", lambda sheet: sheet.head.parameters),
    "macs": Figure("MACs", lambda sheet: sheet.macs),
    "trunk_macs": Figure("  trunk", lambda sheet: sheet.trunk.macs),
    "head_macs": Figure("  head", lambda sheet: sheet.head.macs),
    "flops": Figure("FLOPs", lambda sheet: sheet.flops, brief),
    "weight_bytes": Figure("weight memory", lambda sheet: sheet.total.weight_bytes, memory),
    "inference_bytes": Figure("inference memory", lambda sheet: sheet.total.inference_bytes, memory),
    "training_bytes": Figure("training memory", lambda sheet: sheet.total.training_bytes, memory),
    "receptive_field": Figure("receptive field", lambda sheet: sheet.last_conv.receptive_field),
}


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """From `before` to `after`. Layers are matched by name."""

    after: Sheet
    before: Sheet

    @property
    def added(self) -> list[str]:
        return [name for name in self.after.architecture.names if name not in self.before.architecture.names]

    @property
    def removed(self) -> list[str]:
        return Comparison(self.before, self.after).added

    @property
    def changed(self) -> list[str]:
        """The layers in both whose settings, parameters or compute differ."""
        return [
            name
            for name in self.after.architecture.names
            if name in self.before.architecture.names
            and (self.after.layer(name) != self.before.layer(name) or any(self._gain(name)))
        ]

    @property
    def changes(self) -> dict[str, Change]:
        return {key: Change(figure.of(self.before), figure.of(self.after)) for key, figure in FIGURES.items()}

    def to_data(self) -> dict[str, Any]:
        layers = {
            verb: [{"name": name, **self._gain(name)._asdict()} for name in names]
            for verb, names in self._layers.items()
        }
        changes = {key: change.to_data() for key, change in self.changes.items()}
        return self.after.to_data() | {"against": self.before.to_data(), **layers, "changes": changes}

    def __str__(self) -> str:
        after, before = self.after, self.before
        own_setting = f" at {after.setting}" if after.setting != before.setting else ""
        return paragraphs(
            notes(f"{after.title}{own_setting} against {before.title} at {before.setting}"),
            self._layer_table(),
            self._figure_table(),
            notes(
                f"The head holds {share(before.head.parameters, before.parameters):.2%} of the parameters before, "
                f"and {share(after.head.parameters, after.parameters):.2%} after."
                if before.architecture.head
                else "",
                f"The receptive field is the last convolution's. {_coverage(before, after)}",
                UNITS,
                "Inference and training memory are activations only.",
            ),
        )

    @property
    def _layers(self) -> dict[str, list[str]]:
        return {"added": self.added, "removed": self.removed, "changed": self.changed}

    def _gain(self, name: str) -> Gain:
        before, after = (
            (sheet[name].parameters, sheet[name].macs) if name in sheet.architecture.names else (0, 0)
            for sheet in (self.before, self.after)
        )
        return Gain(after[0] - before[0], after[1] - before[1])

    def _layer_table(self) -> str:
        rows = [(verb, name, *map(_signed, self._gain(name))) for verb, names in self._layers.items() for name in names]
        if not rows:
            return "The layers are the same."
        layers = {layer.name: layer for sheet in (self.before, self.after) for layer in sheet.architecture.layers}
        notable = [row for row in rows if not isinstance(layers[row[1]], ReLU | Dropout)]
        return table(("", "layer", "parameters", "MACs"), *(notable or rows), left=2)

    def _figure_table(self) -> str:
        names = self.before.title, self.after.title
        if names[0] == names[1] or max(map(len, names)) > 14:
            names = "before", "after"
        rows: list[Sequence[str]] = []
        for figure, change in zip(FIGURES.values(), self.changes.values(), strict=True):
            if any(change):
                percent = "new" if change.fraction is None else _signed(change.fraction, "{:.2%}".format)
                rows.append(
                    (figure.label, *map(figure.spelt, change), _signed(change.difference, figure.spelt), percent)
                )
        return table(("", *names, "change", ""), *rows)


def _signed(number: float, spelt: Callable[[Any], str] = "{:,}".format) -> str:
    return "+" * (number > 0) + spelt(number)


def _coverage(before: Sheet, after: Sheet) -> str:
    if before.last_conv.covers_input == after.last_conv.covers_input:
        return "Both cover the input." if after.last_conv.covers_input else "Neither covers the input."
    return "It now covers the input." if after.last_conv.covers_input else "It no longer covers the input."
