"""Kernels use raw memory, so tests watch what they touch."""

from contextlib import contextmanager

import numpy as np
import pytest

from vggnet.engine.cpu.runtime import arrays

BAND = 4096
MARK = np.float32("nan").view(np.int32) + 12345


@contextmanager
def guarded():
    """Give every buffer NaN as its content, which shows if it is used, and bands that no kernel may write to.

    The engine gets all that it writes to from `arrays.allocate`. This yields `new_array`, for the caller's own arrays.
    """
    buffers = []

    def allocate(count):
        buffer = np.full(count + 2 * BAND, MARK, np.int32)
        buffers.append(buffer)
        return buffer[BAND:-BAND].view(np.float32)

    def borrow(workspace):
        return None, np.array([arrays.address(allocate(size)) for size in workspace.sizes])  # each with its own bands

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "allocate", allocate)
        patch.setattr(arrays, "MIN_RECYCLED_FLOATS", np.inf)
        patch.setattr(arrays.Workspace, "borrow", borrow)
        patch.setattr(arrays.Workspace, "give_back", lambda *_: None)
        yield arrays.new_array
    for buffer in buffers:
        assert (buffer[:BAND] == MARK).all() and (buffer[-BAND:] == MARK).all(), "a kernel wrote outside its buffer"
