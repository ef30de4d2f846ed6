"""Plots a confusion matrix."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from vggnet.plots.slide import Plot
from vggnet.utils.text import drawable

MAX_ROWS = 25
MAX_OTHER_COLUMNS = 15


def plot(counts: Mapping[tuple[int, int], int], names: Sequence[str], title: str) -> Figure:
    """Draw `counts`, whose keys are a true and a predicted class, as indices into `names`.

    The rows are the true classes, or those with the most mistakes. The columns add the classes that are most often
    predicted for them.
    """
    mistakes: Counter[int] = Counter()
    for (label, predicted), count in sorted(counts.items()):
        mistakes[label] += count if label != predicted else 0
    rows = sorted(label for label, _ in mistakes.most_common(MAX_ROWS))
    other_predictions: Counter[int] = Counter()
    for (label, predicted), count in counts.items():
        if label in rows and predicted not in rows:
            other_predictions[predicted] += count
    columns = rows + [predicted for predicted, _ in other_predictions.most_common(MAX_OTHER_COLUMNS)]
    headings = [drawable(names[column]) for column in columns]
    if len(other_predictions) > MAX_OTHER_COLUMNS:
        headings.append("(any other)")

    matrix = np.zeros((len(rows), len(headings)), int)
    for (label, predicted), count in counts.items():
        if label in rows:
            matrix[rows.index(label), columns.index(predicted) if predicted in columns else -1] += count
    shares = matrix / matrix.sum(axis=1, keepdims=True)

    cell = max(0.3, 0.09 * len(str(matrix.max())) + 0.05, 3 / len(headings))  # inches
    figure = Plot(figsize=(cell * len(headings), cell * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1))
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for y, x in np.argwhere(matrix):
        axes.text(x, y, str(matrix[y, x]), ha="center", va="center", color="white" if shares[y, x] > 0.6 else "black")
    axes.set_xticks(range(len(headings)), headings, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(rows)), headings[: len(rows)], parse_math=False)
    if len(headings) > len(rows):
        axes.axvline(len(rows) - 0.5, color="grey", linewidth=0.8)
    if len(mistakes) > len(rows):
        title += f"\nthe {len(rows)} of {len(mistakes)} classes with the most mistakes"
    axes.set(title=title, xlabel="predicted class", ylabel="true class")
    bar = axes.inset_axes((1 + 0.4 / len(headings), 0, 0.15 / cell / len(headings), 1))
    figure.colorbar(image, bar, label="share of the true class")
    return figure
