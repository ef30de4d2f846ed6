"""What every kernel is built from: access to raw memory, atomic counters, calls by address and index arithmetic.

Nothing here imports Numba, so that cached kernels start without it. `runtime/lowering.py` gives Numba the helpers, and
implements the primitives, which have no body in Python.
"""

from collections.abc import Callable
from typing import Any

from vggnet.engine.cpu.kernels.jobs import Map

HELPERS: dict[Callable[..., Any], set[str]] = {}
"""The plain functions that kernels may call, each with LLVM's fast-math flags for it."""


def helper[F: Callable[..., Any]](function: F) -> F:
    """Make a plain function callable from kernels too."""
    HELPERS[function] = set()
    return function


def reduction[F: Callable[..., Any]](function: F) -> F:
    """Make a `helper` whose sums may be added up in vectors, and so in another order."""
    HELPERS[function] = {"reassoc", "contract"}
    return function


def read(record: type, address: int) -> Any:
    """Return the job of class `record` that lies at `address`."""


def job_at(record: type, address: int) -> Any:
    """Do as `read`, but load each field only as it is used. That compiles quicker, but cannot be unpacked."""


def floats(address: int) -> Any:
    """Return the memory at an address as an array of float32, with no bounds."""


def doubles(address: int) -> Any:
    """Return the memory at an address as an array of float64."""


def octets(address: int) -> Any:
    """Return the memory at an address as an array of uint8."""


def integers(address: int) -> Any:
    """Return the memory at an address as an array of int32."""


def longs(address: int) -> Any:
    """Return the memory at an address as an array of int64."""


def atomic_add(address: int, amount: int) -> Any:
    """Add to a 64-bit counter, atomically, and return what it was."""


def atomic_load(address: int) -> Any:
    """Read a counter. What other threads wrote before their `atomic_add` is then visible."""


def call(function: int, arguments: tuple[int, ...]) -> None:
    """Call the C function at a byte address with a tuple of integers."""


@helper
def pixel(maps: Map, image: int, y: int, x: int) -> int:
    """Return the address of a pixel's first channel."""
    return maps.address + image * maps.image_stride + y * maps.row_stride + x * maps.pixel_stride


@helper
def position(maps: Map, index: int) -> tuple[int, int, int]:
    """Return the image, y and x of a pixel, counted across, then down, then through the images."""
    row, x = divmod(index, maps.width)
    return row // maps.height, row % maps.height, x


@helper
def fill(address: int, count: int, value: float) -> None:
    for index in range(count):
        floats(address)[index] = value


@helper
def split_range(total: int, parts: int, index: int) -> tuple[int, int]:
    """Return the start and the length of one of `parts` nearly equal runs.

    >>> [split_range(10, 3, index) for index in range(3)]
    [(0, 3), (3, 3), (6, 4)]
    """
    start = total * index // parts
    return start, total * (index + 1) // parts - start


@helper
def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size
