"""The engine: a frozen copy of a model's weights, run by our own kernels on NumPy arrays."""

from vggnet.engine.runner import Engine

__all__ = ["Engine"]
