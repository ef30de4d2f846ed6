"""The processor's vector shape, and the register tiles that follow from it."""

import os
from collections.abc import Mapping
from pathlib import Path

from llvmlite import binding

from vggnet.errors import VGGError

# Floats in a vector: (rows, vectors) of the product's register tile. NEON and AVX-512 have 32 registers, AVX2 has 16.
REGISTER_TILES = {4: (6, 4), 8: (6, 2), 16: (12, 2)}


def _features() -> Mapping[str, bool]:
    """Return which of x86's extensions the processor has, or nothing for another kind."""
    return binding.get_host_cpu_features() if binding.get_process_triple().startswith("x86") else {}


def _lanes(features: Mapping[str, bool]) -> int:
    """Return the floats in a vector. `VGGNET_LANES` overrides it, so that one machine can test every width."""
    if forced := os.environ.get("VGGNET_LANES"):
        if forced not in map(str, REGISTER_TILES):
            raise VGGError(f"VGGNET_LANES must be 4, 8 or 16, not {forced!r}")
        return int(forced)
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def has_quick_integers(features: Mapping[str, bool]) -> bool:
    """Return whether 16-bit products outrun float32's. With NEON, or AVX-512 without VNNI, they can only tie."""
    return bool(features.get("avx512vnni" if features.get("avx512f") else "avx2"))


def _second_level_floats() -> int:
    """Return the size of a core's second-level cache as Linux reports it, or else that of the smallest in wide use."""
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().removesuffix("K\n")) * 256
    except OSError, ValueError:
        return 128 * 1024


L2_FLOATS = _second_level_floats()
LANES = _lanes(_features())
QUICK_INTEGERS = has_quick_integers(_features())
ROWS, VECTORS = REGISTER_TILES[LANES]
"""The rows of a matrix product whose sums fit the registers, and the vectors in each."""
PANEL = VECTORS * LANES
"""Output channels that one Winograd product yields."""
WIDE_PANEL = 8 * LANES
"""Output channels that one sparse product yields. Eight sums hide the latency of a multiply-add."""
DEPTH = 64
"""Input channels in one Winograd product."""
SPARSE_DEPTH = 8192 // WIDE_PANEL
"""Input channels in one sparse product, so that their weights fit a first-level cache of 32 KB."""
CACHE_LINE = 16
"""Floats in a cache line."""
MASK_GROUP = 16
"""Channels whose bits of a ReLU's mask are stored as one integer. It divides every panel."""


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
