"""The engine behind the PyTorch module's calls."""

from vggnet.frozen.module import Frozen, freeze

__all__ = ["Frozen", "freeze"]
