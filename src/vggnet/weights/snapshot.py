"""Weights that never change, for a frozen network, a loss or a task to own."""

from collections.abc import Iterator, Mapping
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_FILTERS = 128
"""A block holds a multiple of this many filters, which is a whole number of panels for any processor."""
BLOCK_VALUES = 1 << 23
"""And at least this many values, which the allocator hands back to the system as soon as they are dropped."""


class Snapshot(Mapping[str, NDArray[np.float32]]):
    """A model's exact tensors. Reading one gives a copy, so nothing can change them.

    Filters are stored in blocks. A back end that has rearranged a block without rounding it can `share` its own copy,
    so that VGG-16's 553 MB are not in memory twice.
    """

    def __init__(self, tensors: Mapping[str, NDArray[np.float32]], copy: bool = True) -> None:
        """Without `copy`, the caller promises that nothing will write to the filters."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._blocks: dict[str, list[NDArray[np.float32]]] = {}
        for key, tensor in tensors.items():
            self._shapes[key] = tensor.shape
            if tensor.ndim < 4:
                self._blocks[key] = [tensor.copy()]
            else:
                blocks = (tensor[rows] for rows in self.block_rows(key))
                self._blocks[key] = [block.copy() if copy else block for block in blocks]

    @classmethod
    def of(cls, tensors: Mapping[str, NDArray[np.float32]], copy: bool = False) -> Snapshot:
        """Return the tensors as a snapshot, unless they are one already."""
        return tensors if isinstance(tensors, Snapshot) else cls(tensors, copy)

    def block_rows(self, key: str) -> list[slice]:
        """Return the filters that each block of a convolution's weight holds."""
        filters, *each = self._shapes[key]
        step = ceil(BLOCK_VALUES / (prod(each) * BLOCK_FILTERS)) * BLOCK_FILTERS
        return [slice(first, min(filters, first + step)) for first in range(0, filters, step)]

    def block(self, key: str, index: int) -> NDArray[np.float32]:
        """Return one block as (filters, inputs, kernel, kernel), to be read only. It is copied only if it must be."""
        rows = self.block_rows(key)[index]
        return self._blocks[key][index].reshape(-1, *self._shapes[key][1:])[: rows.stop - rows.start]

    def plain_block(self, key: str, index: int) -> NDArray[np.float32] | None:
        """Return a block as it is stored, if that is as a contiguous (filters, inputs, kernel, kernel)."""
        block = self._blocks[key][index]
        return block if block.ndim == 4 and block.flags.c_contiguous else None

    def blocks(self, key: str) -> Iterator[NDArray[np.float32]]:
        """Yield any tensor's parts in order, to be read only."""
        if len(self._shapes[key]) < 4:
            return iter(self._blocks[key])
        return (self.block(key, index) for index in range(len(self._blocks[key])))

    def share(self, key: str, index: int, same_values: NDArray[np.float32]) -> None:
        """Drop a block for a view of the same values, as (panels, filters in a panel, inputs, kernel, kernel)."""
        self._blocks[key][index] = same_values

    def __getitem__(self, key: str) -> NDArray[np.float32]:
        return np.concatenate(list(self.blocks(key))) if self._shapes[key] else self._blocks[key][0].copy()

    def __contains__(self, key: object) -> bool:
        return key in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (dict(self), False)
