"""What a back end offers, and the cache in which a model's owner keeps its back ends."""

import os
from collections.abc import Callable, Hashable, Mapping
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from vggnet.engine.plan import Plan
from vggnet.errors import check_choice
from vggnet.weights import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ABSOLUTE, SQUARED, UNIT_SQUARED, CHARBONNIER = range(4)
"""The kinds of distance. UNIT_SQUARED first divides a pixel by its length plus UNIT_EPSILON, as in LPIPS."""
UNIT_EPSILON = 1e-10
PRECISIONS = "float32", "fast"
"""`fast` promises an error no worse than bfloat16's. A back end chooses how, for each layer and processor."""


def chosen_backend() -> str | None:
    """Return what VGGNET_BACKEND asks for on every device: the back end on `torch`'s operations, or `autograd`."""
    name = os.environ.get("VGGNET_BACKEND")
    return check_choice("VGGNET_BACKEND", name, ("torch", "autograd")) if name else None


class Comparison(NamedTuple):
    """A sum over two maps' pixels and channels: of `scale * mask * weights[channel] * distance`."""

    kind: int
    epsilon: float
    """Charbonnier's distance is the root of this number's square plus the difference's."""
    weights: Tensor
    """(C,) in float32, on the maps' device."""
    scale: float
    mask: Tensor | None
    """(N or 1, 1, H, W)."""
    tied: Tensor | None
    """(N, 1, H, W): where the two maps have seen the same input. None means that they may have anywhere."""


class Backend(Protocol):
    """Runs one model on one device, in one precision. Maps are (N, C, H, W), and it stores its own channels last."""

    dtype: torch.dtype
    grad_dtype: torch.dtype
    """As wide as `dtype`, so that a gradient can overwrite its map."""
    batch_pixels: int
    """The input pixels in one call beyond which a larger batch gains nothing."""
    has_compare: bool
    """Whether it has a kernel for distances."""

    def plan(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, needs_grad: bool) -> Plan:
        """Return the plan that gives the named layers, from images of this shape or from the layer `after`."""

    def run(self, plan: Plan, x: Tensor, hashes: Tensor | None = None) -> list[Tensor]:
        """Run forward. Return the maps of `plan.outputs`, and then the tape that `backward` needs.

        `hashes` is (N, 1, H, W), and identifies each pixel's receptive field, for a back end that `breaks_ties`.
        """

    def backward(
        self, plan: Plan, tape: Tensor, grad_outputs: Mapping[str, Tensor], total: Tensor | None, in_place: bool
    ) -> Tensor:
        """Return the gradient of a run's input, added to `total` if there is one.

        `in_place` saves a copy by overwriting the deepest of `grad_outputs`. That one, and a `total` that is not a
        batch of images, must have the strides of this back end's maps.
        """

    def compare(self, comparison: Comparison, x: Tensor, y: Tensor, *, needs_grad: bool) -> Tensor:
        """Return each image's sum, (N,). With `needs_grad`, overwrite `x` with its gradient."""

    def has_similarity(self, channels: int) -> bool:
        """Return whether it has `moments` and `similarity_gradient`, the kernels of DISTS, for maps of this depth."""
        return False

    def moments(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        """Return (N, 3, 2, C) in float64: for `x`, `y` and their difference, the sums of values and of squares."""
        raise TypeError("this back end has no such kernel")

    def similarity_gradient(self, x: Tensor, y: Tensor, mask: Tensor | None, factors: Tensor) -> None:
        """Overwrite `x` with `Similarity`'s gradient, given its `factors`."""
        raise TypeError("this back end has no such kernel")

    def tape_bytes(self, plan: Plan) -> int:
        """Return the size of one image's tape."""

    def empty_outputs(self, plan: Plan, x: Tensor) -> list[Tensor]:
        """Return uninitialised tensors with the shapes and strides of `run`'s results, for `torch.compile`."""

    def empty_gradient(self, plan: Plan, tape: Tensor) -> Tensor:
        """Return an uninitialised tensor with the shape and strides of `backward`'s result."""


class BackendCache:
    """A model's snapshot, and the back ends made from it so far. A pickle or a deep copy holds none of them."""

    def __init__(self, model: Model, precision: str = "float32") -> None:
        self.model, self.precision = model, check_choice("precision", precision, PRECISIONS)
        self._made: dict[Hashable, Any] = {}
        self._lock = Lock()

    def get[T](self, key: Hashable, make: Callable[[Model], T]) -> T:
        """Return the back end under `key`, made by `make` at its first use."""
        if key not in self._made:
            with self._lock:
                if key not in self._made:
                    self._made[key] = make(self.model)
        backend: T = self._made[key]
        return backend

    def drop(self, is_unwanted: Callable[[Any], bool]) -> None:
        """Free the back ends whose keys are unwanted."""
        self._made = {key: backend for key, backend in self._made.items() if not is_unwanted(key)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.precision)
