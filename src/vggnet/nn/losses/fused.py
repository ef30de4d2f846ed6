"""An objective's values and gradient on the engine, in one operator.

Input and target go down the network side by side. At each compared layer the term's gradient overwrites the input's
map, and the target's is dropped. The way back then needs only those gradients and the tapes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vggnet.architecture import Pool
from vggnet.engine.backend import Comparison
from vggnet.engine.plan import Plan
from vggnet.nn.devices import without_autocast
from vggnet.nn.losses.objective import Encoded, Objective, for_images
from vggnet.nn.losses.terms import (
    PIXELS,
    TARGET_PIXELS,
    Difference,
    Similarity,
    Statistic,
    Term,
    masked,
    needs_ties,
    weights_like,
)
from vggnet.nn.losses.tiles import Tile
from vggnet.nn.ops import ties
from vggnet.nn.ops.backends import breaks_ties
from vggnet.nn.ops.register import HANDLES, Handle, define, refuse_second_derivative, wants_grad

BAND_CHANNELS = 16
"""A term without a kernel takes a map in bands of rows, so that its temporaries stay as small as a map this deep."""
LIVE_MAPS = 3
"""What a layer holds at once: its input and output for `x`, and its output for the target."""

type SumsByTerm = dict[Term, Tensor]


class Descent(NamedTuple):
    """What one tile of some images leaves for the way back."""

    images: slice
    tile: Tile
    tapes: list[tuple[Plan, Tensor]]
    grads: list[Tensor | None]
    """For each stop, the gradient of its terms."""


class Operands(NamedTuple):
    """One piece of a term's maps, and their mask."""

    x: Tensor
    y: Tensor
    mask: Tensor | None


type OnDescent = Callable[[Descent], object]


def fused_loss(
    objective: Handle[Objective], dtype: torch.dtype, x: Tensor, y: Tensor | None, encoded: Encoded, mask: Tensor | None
) -> Tensor:
    """Return each image's loss, with a gradient for `x` alone. `y` stays attached, to refuse a mixed derivative."""
    keys, targets = " ".join(encoded), [*encoded.values()]
    values: Tensor = _operator(x, y, targets, mask, keys, objective.key, dtype, wants_grad(x))[0]
    return values


def fused_terms(
    objective: Handle[Objective], dtype: torch.dtype, x: Tensor, y: Tensor | None, encoded: Encoded, mask: Tensor | None
) -> Tensor:
    """Do as `fused_loss`, but return `Objective.values`, so that each layer has a gradient of its own."""
    make = partial(FusedLoss, objective.value, dtype, encoded=encoded)
    values: Tensor = _ByLayer.apply(x, y, mask, make, wants_grad(x))[0]
    return values


class FusedLoss:
    """One evaluation of an objective on a back end, a few images and a tile at a time."""

    def __init__(
        self,
        objective: Objective,
        dtype: torch.dtype,
        x: Tensor,
        y: Tensor | None,
        mask: Tensor | None,
        encoded: Encoded,
    ) -> None:
        self._objective, self._tiler = objective, objective.tiler
        self._backend = objective.net.backend(x.device, dtype)
        self._x, self._y = x.detach(), None if y is None else y.detach()
        self._encoded = {key: tensor.movedim(1, -1).contiguous().movedim(-1, 1) for key, tensor in encoded.items()}
        self._masks = objective.masks(None if mask is None else mask.detach())
        self._shapes = self._tiler.shapes(*x.shape[2:])
        self._compared = objective.layers
        # On large images it stops after each pool too, so that a map can go as soon as it has been pooled.
        is_large = prod(x.shape[2:]) > self._backend.batch_pixels or objective.memory is not None
        pools = {layer.name for layer in self._tiler.layers if isinstance(layer, Pool) and is_large}
        self._stops = [name for name in self._shapes if name in {PIXELS, *self._compared, *pools}]
        self._target_depth = max((self._stops.index(term.layer) for term in objective.unencoded(encoded)), default=0)
        self._max_pixels = self._affordable_pixels()

    @property
    def fits_at_once(self) -> bool:
        """Whether the budget holds the descents of all the images."""
        return self._x[:, 0].numel() <= self._max_pixels

    def run(self, on_descent: OnDescent | None) -> Tensor:
        """Return `Objective.values`. If a gradient is needed, `on_descent` gets what `backward` takes."""
        count, _, height, width = self._x.shape
        max_pixels = min(self._max_pixels, max(self._backend.batch_pixels, height * width))
        batches, tiles = self._tiler.split(count, height, width, max_pixels)
        # A statistic's gradient in one tile depends on all the others, so those take a first pass.
        has_statistics = any(isinstance(term, Statistic) for term in self._objective.terms)
        takes_two_passes = on_descent is not None and len(tiles) > 1 and has_statistics
        values = []
        with without_autocast(self._x):
            for images in batches:
                totals = self._sum_tiles(images, tiles, None, {}) if takes_two_passes else {}
                totals = self._sum_tiles(images, tiles, on_descent, totals)
                values.append(self._objective.finish([totals[term] for term in self._objective.terms], self._x))
        return torch.cat(values, 1)

    def backward(self, grad_input: Tensor, descent: Descent, factors: Tensor | None = None) -> None:
        """Add a descent's gradient to `grad_input`. `factors` is (layers, N), and weighs each layer's share.

        The descent is used up: each part is freed as soon as it can be.
        """
        images, tile, tapes, grads = descent
        if factors is not None:
            for name, factor in zip(self._compared, factors[:, images, None, None, None], strict=True):
                grad = grads[self._stops.index(name)]
                assert grad is not None
                grad.mul_(factor)
        grad_input = tile.cut(grad_input[images])
        if grads[0] is not None:
            grad_input += grads[0]
        grads[0] = grad_input
        grad = grads.pop()
        while tapes:
            plan, tape = tapes.pop()
            assert grad is not None
            grad = self._backend.backward(plan, tape, {plan.outputs[0]: grad}, grads.pop(), in_place=True)

    def _affordable_pixels(self) -> int:
        """Return how many input pixels fit the memory budget."""
        held = peak = 0
        for name, shape in self._shapes.items():
            peak = max(peak, held + LIVE_MAPS * prod(shape))
            if name in self._compared:
                held += prod(shape)
        backend, budget = self._backend, self._objective.budget(self._x.device)
        tape = backend.tape_bytes(backend.plan(tuple(self._x.shape), (self._stops[-1],), None, needs_grad=True))
        return budget * prod(self._x.shape[2:]) // (peak * backend.dtype.itemsize + tape)

    def _sum_tiles(
        self, images: slice, tiles: Sequence[Tile], on_descent: OnDescent | None, known: SumsByTerm
    ) -> SumsByTerm:
        """Return each term's sums over all tiles. Those that a first pass has found are `known`."""
        totals: SumsByTerm = {}
        for tile in tiles:
            for term, sums in self._run_tile(images, tile, on_descent, known):
                totals[term] = term.merge(totals[term], sums) if term in totals else sums
        return totals | known

    def _run_tile(
        self, images: slice, tile: Tile, on_descent: OnDescent | None, known: SumsByTerm
    ) -> Iterator[tuple[Term, Tensor]]:
        """Yield each term's sums over one tile, and then hand over the descent."""
        needs_grad = on_descent is not None
        x = tile.cut(self._x[images])
        y = None if self._y is None else tile.cut(for_images(self._y, images))
        hashes, tied = self._ties(images, tile) if needs_grad and breaks_ties(x.device) else ({}, {})
        tapes: list[tuple[Plan, Tensor]] = []
        grads: list[Tensor | None] = []
        for depth, name in enumerate(self._stops):
            # The next maps come first, since a gradient overwrites these.
            next_x, next_y = x, None
            if y is not None and depth < self._target_depth:
                next_y = self._forward(y, depth, needs_grad=False)[0]
            if name not in self._compared:
                y = None  # which frees it before the next map is made
            if name != self._stops[-1]:
                next_x, plan, tape = self._forward(x, depth, needs_grad=needs_grad, hashes=hashes.get(name))
                tapes.append((plan, tape))
            if name in self._compared:
                x = x.clone() if name == PIXELS else x
                yield from self._compare(name, x, y, tied.get(name), images, tile, known, needs_grad=needs_grad)
            grads.append(self._as_grad(x) if needs_grad and name in self._compared else None)
            x, y = next_x, next_y
        if on_descent:
            on_descent(Descent(images, tile, tapes, grads))

    def _ties(self, images: slice, tile: Tile) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return, by stop, the hashes of the input's receptive fields, and for L1 where the target's are the same."""
        hashes = self._hash_stops(tile.cut(self._x[images]))
        target = self._encoded.get(TARGET_PIXELS, self._y)
        if target is None or not needs_ties(self._objective.terms):
            return hashes, {}
        target_hashes = self._hash_stops(tile.cut(for_images(target, images)))
        return hashes, {name: hashes[name] == target_hashes[name] for name in self._compared}

    def _hash_stops(self, x: Tensor) -> dict[str, Tensor]:
        fields = ties.of_pixels(x)
        hashes = {PIXELS: fields.hashes()}
        for layer in self._tiler.layers:
            fields = fields.through([layer])
            if layer.name in self._stops:
                hashes[layer.name] = fields.hashes()
                fields = ties.ReceptiveHashes(hashes[layer.name])
        return hashes

    def _forward(
        self, maps: Tensor, depth: int, *, needs_grad: bool, hashes: Tensor | None = None
    ) -> tuple[Tensor, Plan, Tensor]:
        """Run from one stop to the next. Return the output, with the plan and the tape for its gradient."""
        after, name = self._stops[depth : depth + 2]
        plan = self._backend.plan(tuple(maps.shape), (name,), None if after == PIXELS else after, needs_grad)
        output, tape = self._backend.run(plan, maps, hashes)
        return output, plan, tape

    def _as_grad(self, maps: Tensor) -> Tensor:
        """View maps in the type of their gradient. An image is float32 on any back end."""
        return maps.view(self._backend.grad_dtype) if maps.dtype == self._backend.dtype else maps

    def _compare(
        self,
        name: str,
        x: Tensor,
        y: Tensor | None,
        tied: Tensor | None,
        images: slice,
        tile: Tile,
        known: SumsByTerm,
        *,
        needs_grad: bool,
    ) -> Iterator[tuple[Term, Tensor]]:
        """Yield the sums of the terms at one layer. With `needs_grad`, overwrite `x` with their gradient."""
        stride = self._tiler.strides[name]
        terms = [term for term in self._objective.terms if term.layer == name]
        core = tile.core(x, stride)
        target_maps = {} if y is None else {name: tile.core(y, stride)}
        tied = None if tied is None else tile.core(tied, stride)
        mask = self._objective.mask_in(self._masks, name, images, tile)
        copies = [core.clone(memory_format=torch.channels_last) if needs_grad else core for _ in terms[1:]]
        for term, maps in zip(terms, [core, *copies], strict=True):
            operands = Operands(maps, self._objective.target(term, target_maps, self._encoded, images, tile), mask)
            if isinstance(term, Difference):
                yield term, self._difference(term, operands, tied, needs_grad=needs_grad)
            elif isinstance(term, Statistic):
                yield term, self._statistic(term, operands, known.get(term), needs_grad=needs_grad)
        if needs_grad:
            for grad in copies:
                self._as_grad(core).add_(self._as_grad(grad))
            tile.clear_halo(x, stride)

    def _difference(self, term: Difference, operands: Operands, tied: Tensor | None, *, needs_grad: bool) -> Tensor:
        """Return a difference's sums. With `needs_grad`, overwrite `x` with its gradient."""
        positions = prod(self._shapes[term.layer][1:])
        if self._backend.has_compare:
            x, y, mask = operands
            comparison = Comparison(term.kind, term.epsilon, weights_like(term, self._x), 1 / positions, mask, tied)
            return self._backend.compare(comparison, x, y, needs_grad=needs_grad) * positions

        def band_sums(x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
            if not needs_grad:
                return term.sums(x.float(), y.float(), mask)
            distances, grad = term.map_and_gradient(x.float(), y.float())
            torch.mul(grad, 1 / positions if mask is None else mask / positions, out=self._as_grad(x))
            return masked(distances, mask).sum((1, 2, 3))

        return reduce(term.merge, (band_sums(*band) for band in self._bands(operands)))

    def _statistic(self, term: Statistic, operands: Operands, sums: Tensor | None, *, needs_grad: bool) -> Tensor:
        """Return a statistic's sums, unless they are known. With `needs_grad`, overwrite `x` with its gradient."""
        x, y, mask = operands
        positions = prod(self._shapes[term.layer][1:])
        if isinstance(term, Similarity) and x.numel() and self._backend.has_similarity(x.shape[1]):
            sums = term.centred(self._backend.moments(x, y, mask), x, mask) if sums is None else sums
            if needs_grad:
                self._backend.similarity_gradient(x, y, mask, term.factors(sums, positions))
            return sums
        bands = self._bands(operands)
        if sums is None:
            sums = reduce(term.merge, (term.sums(x.float(), y.float(), mask) for x, y, mask in bands))
        if needs_grad:
            gradient = term.gradient(sums, positions)
            for x, y, mask in bands:
                torch.mul(gradient(x.float(), y.float()), 1 if mask is None else mask, out=self._as_grad(x))
        return sums

    def _bands(self, operands: Operands) -> list[Operands]:
        """Cut the maps into bands of rows. A target that is a statistic has no rows, and serves each band."""
        x, y, mask = operands
        rows = max(1, BAND_CHANNELS * self._backend.batch_pixels // max(1, x[:, :, :1].numel()))
        bands = [slice(start, start + rows) for start in range(0, max(1, x.shape[2]), rows)]
        return [
            Operands(x[:, :, band], y[:, :, band] if y.ndim == 4 else y, None if mask is None else mask[:, :, band])
            for band in bands
        ]


class _ByLayer(torch.autograd.Function):
    """Each layer's values. The way back has to wait for `backward`, which says how the caller has weighted them.

    The descents are kept until then if they fit the budget. Otherwise, and in a second `backward`, they are made again.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor | None, mask: Tensor | None, make: Callable[..., FusedLoss], needs_grad: bool
    ) -> tuple[Tensor, Tensor]:
        loss, ctx.make, ctx.descents = make(x, y, mask), make, []
        values = loss.run(ctx.descents.append if needs_grad and loss.fits_at_once else None)
        zero = x.new_zeros(())  # joins the gradient to this node, so that differentiating it again is refused
        ctx.save_for_backward(x, y, mask, zero)
        ctx.set_materialize_grads(False)
        return values, zero

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        factors, grad_of_gradient = grad_outputs
        if grad_of_gradient is not None:
            refuse_second_derivative()
        if factors is None:
            return (None,) * 5
        x, y, mask, zero = ctx.saved_tensors
        loss, grad_input = ctx.make(x, y, mask), x.new_zeros(x.shape)
        descents, ctx.descents = ctx.descents, []
        backward = partial(loss.backward, grad_input, factors=factors.detach())
        with torch.no_grad():
            for descent in descents:
                backward(descent)
            if not descents:
                loss.run(backward)
        return grad_input + zero if torch.is_grad_enabled() else grad_input, None, None, None, None


def _distance(
    x: Tensor,
    y: Tensor | None,
    encoded: list[Tensor],
    mask: Tensor | None,
    keys: str,
    handle: str,
    dtype: torch.dtype,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Return the values and, at once, their gradient, so that autograd keeps nothing else."""
    grad_input = x.new_zeros(x.shape if needs_grad else 0)
    loss = FusedLoss(HANDLES[handle].value, dtype, x, y, mask, dict(zip(keys.split(), encoded, strict=True)))
    return loss.run(partial(loss.backward, grad_input) if needs_grad else None).sum(0), grad_input


def _fake(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, needs_grad = arguments
    return x.new_empty(x.shape[0]), x.new_empty(x.shape if needs_grad else 0)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.encoded_count = len(inputs[2])
    ctx.save_for_backward(output[1])


def _autograd(ctx: Any, grad_values: Tensor | None, grad_of_gradient: Tensor | None) -> tuple[Any, ...]:
    if grad_of_gradient is not None:
        refuse_second_derivative()
    grad_input = None if grad_values is None else grad_values[:, None, None, None] * ctx.saved_tensors[0]
    return grad_input, None, [None] * ctx.encoded_count, None, None, None, None, None


_operator = define(_distance, _fake, _autograd, _setup_context)
