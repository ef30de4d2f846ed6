"""Training on the engine."""

from vggnet.accelerated.module import accelerate

__all__ = ["accelerate"]
