"""The sizes at which a painting and its styles are worked on, and the steps at each."""

from math import ceil, log2, prod, sqrt

from vggnet.errors import VGGError
from vggnet.images.boxes import Size
from vggnet.images.geometry import check_size
from vggnet.synthesis import Level

DEFAULT_SIDE, DEFAULT_STEPS = 512, 32
FIRST_SIDE = 128
"""The longer side at which the optimisation starts."""
MIN_SIDE = 32
MIN_STEPS = 12


def schedule(content: Size, side: int, steps: int | None) -> list[Level]:
    """Return each size to work at, with its steps. Sizes grow by the root of two up to a longer side of `side`.

    The steps shrink by the same factor, but the last size, which has to converge, takes twice its share: `steps`.

    >>> [tuple(level) for level in schedule((4000, 3000), 364, 20)]
    [((129, 97), 29), ((182, 136), 20), ((257, 193), 15), ((364, 273), 20)]
    """
    final = scaled(content, side / max(content))
    if min(final) < MIN_SIDE:
        raise VGGError(f"the image would be {final[0]}x{final[1]}, but each side needs {MIN_SIDE}: raise the size")
    check_size(final, " once stylised")
    doublings = max(0, log2(min(side / FIRST_SIDE, min(final) / MIN_SIDE)))
    factors = [2 ** (-level / 2) for level in range(int(2 * doublings), -1, -1)]
    final_steps = steps or DEFAULT_STEPS * DEFAULT_SIDE / max(side, FIRST_SIDE)
    min_steps = 1 if steps else MIN_STEPS
    counts = [*(final_steps / factor / 2 for factor in factors[:-1]), final_steps]
    return [
        Level(scaled(final, factor), max(min_steps, ceil(count))) for factor, count in zip(factors, counts, strict=True)
    ]


def levels_after(levels: list[Level], start: Size) -> list[Level]:
    """Return the levels that go on from an image of this size: the larger ones, or else the last."""
    return [level for level in levels if max(level.size) > max(start) + 1] or levels[-1:]


def style_size(original: Size, canvas: Size, scale: float) -> Size:
    """Return the size to which a style image is resized. At a scale of 1 it has the canvas's area.

    A smaller image is enlarged only half way: all the way would blur the result, and not at all would speckle it.
    """
    factor = sqrt(prod(canvas) / prod(original))
    size = scaled(original, max(min(factor, sqrt(factor)) * scale, MIN_SIDE / min(original)))
    check_size(size, " at this style scale")
    return size


def scaled(size: Size, factor: float) -> Size:
    return round(size[0] * factor), round(size[1] * factor)
