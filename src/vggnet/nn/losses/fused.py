"""An objective's values and gradient on the engine, in one operator.

Input and target go down the network side by side. At each compared layer the term's gradient overwrites the input's
map, and the target's is dropped. The way back then needs only those gradients and the tapes.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from vggnet.architecture import Pool
from vggnet.engine.plan import Plan
from vggnet.nn.devices import at_least_float32, without_autocast
from vggnet.nn.losses.objective import Encoded, Objective, for_images
from vggnet.nn.losses.terms import PIXELS, TARGET_PIXELS, Difference, Similarity, Statistic, Term, has_l1
from vggnet.nn.losses.tiles import Tile
from vggnet.nn.ops import ties
from vggnet.nn.ops.backends import breaks_ties
from vggnet.nn.ops.register import HANDLES, Handle, define, refuse_second_derivative, wants_grad

BAND_CHANNELS = 16
"""Statistics take a map in bands of rows, so that their temporaries stay as small as a map this deep."""
LIVE_MAPS = 3
"""What a layer holds at once: its input and output for `x`, and its output for the target."""

type SumsByTerm = dict[Term, Tensor]


def fused_loss(
    objective: Handle[Objective], dtype: torch.dtype, x: Tensor, y: Tensor | None, encoded: Encoded
) -> Tensor:
    """Return `Objective.values`, with a gradient for `x` alone. `y` stays attached, to refuse a mixed derivative."""
    values: Tensor = _operator(x, y, [*encoded.values()], " ".join(encoded), objective.key, dtype, wants_grad(x))[0]
    return values


class FusedLoss:
    """One evaluation of an objective on a back end, a few images and a tile at a time."""

    def __init__(self, objective: Objective, dtype: torch.dtype, x: Tensor, y: Tensor | None, encoded: Encoded) -> None:
        self._objective, self._tiler = objective, objective.tiler
        self._backend = objective.net.backend(x.device, dtype)
        self._x, self._y, self._encoded = x, y, encoded
        self._shapes = self._tiler.shapes(*x.shape[2:])
        self._compared = {term.layer for term in objective.terms}
        # On large images it stops after each pool too, so that a map can go as soon as it has been pooled.
        is_large = prod(x.shape[2:]) > self._backend.batch_pixels or objective.memory is not None
        pools = {layer.name for layer in self._tiler.layers if isinstance(layer, Pool) and is_large}
        self._stops = [name for name in self._shapes if name in {PIXELS, *self._compared, *pools}]
        self._target_depth = max((self._stops.index(term.layer) for term in objective.unencoded(encoded)), default=0)

    def run(self, grad_input: Tensor | None) -> Tensor:
        """Return each image's value, (N,), and add its gradient to `grad_input` if there is one."""
        batches, tiles = self._split()
        # A statistic's gradient in one tile depends on all the others, so those take a first pass.
        has_statistics = any(isinstance(term, Statistic) for term in self._objective.terms)
        takes_two_passes = grad_input is not None and len(tiles) > 1 and has_statistics
        values = self._x.new_empty(len(self._x))
        for images in batches:
            totals = self._sum_tiles(images, tiles, None, {}) if takes_two_passes else {}
            totals = self._sum_tiles(images, tiles, grad_input, totals)
            values[images] = self._objective.finish([totals[term] for term in self._objective.terms], self._x)
        return values

    def _split(self) -> tuple[list[slice], list[Tile]]:
        """Return the batches and tiles that fit the memory budget."""
        images, _, height, width = self._x.shape
        held = peak = 0
        for name, shape in self._shapes.items():
            peak = max(peak, held + LIVE_MAPS * prod(shape))
            if name in self._compared:
                held += prod(shape)
        backend, budget = self._backend, self._objective.budget(self._x.device)
        tape = backend.tape_bytes(backend.plan(tuple(self._x.shape), (self._stops[-1],), None, needs_grad=True))
        affordable = budget * height * width // (peak * backend.dtype.itemsize + tape)
        return self._tiler.split(images, height, width, min(affordable, max(backend.batch_pixels, height * width)))

    def _sum_tiles(
        self, images: slice, tiles: Sequence[Tile], grad_input: Tensor | None, known: SumsByTerm
    ) -> SumsByTerm:
        """Return each term's sums over all tiles. Those that a first pass has found are `known`."""
        totals: SumsByTerm = {}
        for tile in tiles:
            for term, sums in self._run_tile(images, tile, grad_input, known):
                totals[term] = totals[term] + sums if term in totals else sums
        return totals | known

    def _run_tile(
        self, images: slice, tile: Tile, grad_input: Tensor | None, known: SumsByTerm
    ) -> Iterator[tuple[Term, Tensor]]:
        """Yield each term's sums over one tile, and then take the gradient back."""
        needs_grad = grad_input is not None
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
        if grad_input is not None:
            self._backward(tapes, grads, tile.cut(grad_input[images]))

    def _ties(self, images: slice, tile: Tile) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return, by stop, the hashes of the input's receptive fields, and for L1 where the target's are the same."""
        hashes = self._hash_stops(tile.cut(self._x[images]))
        target = self._encoded.get(TARGET_PIXELS, self._y)
        if target is None or not has_l1(self._objective.terms):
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

    def _backward(self, tapes: list[tuple[Plan, Tensor]], grads: list[Tensor | None], grad_input: Tensor) -> None:
        """Add the terms' gradients, one for each stop, to `grad_input`. Each is freed as soon as it is used."""
        if grads[0] is not None:
            grad_input += grads[0]
        grads[0] = grad_input
        grad = grads.pop()
        while tapes:
            plan, tape = tapes.pop()
            assert grad is not None
            grad = self._backend.backward(plan, tape, {plan.outputs[0]: grad}, grads.pop(), in_place=True)

    def _as_grad(self, maps: Tensor) -> Tensor:
        return maps.view(self._backend.grad_dtype)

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
        copies = [core.clone(memory_format=torch.channels_last) if needs_grad else core for _ in terms[1:]]
        for term, maps in zip(terms, [core, *copies], strict=True):
            target = self._objective.target(term, target_maps, self._encoded, images, tile)
            if isinstance(term, Difference):
                count = prod(self._shapes[name][1:])
                mean = self._backend.compare(
                    term.kind, maps, target, term.weights, 1 / count, needs_grad=needs_grad, tied=tied
                )
                yield term, mean * count
            elif isinstance(term, Statistic):
                yield term, self._statistic(term, maps, target, known.get(term), needs_grad=needs_grad)
        if needs_grad:
            for grad in copies:
                self._as_grad(core).add_(self._as_grad(grad))
            tile.clear_halo(x, stride)

    def _statistic(self, term: Statistic, x: Tensor, y: Tensor, sums: Tensor | None, *, needs_grad: bool) -> Tensor:
        """Return a statistic's sums, unless they are known. With `needs_grad`, overwrite `x` with its gradient."""
        positions = prod(self._shapes[term.layer][1:])
        if isinstance(term, Similarity) and x.numel() and self._backend.has_similarity(x.shape[1]):
            sums = self._backend.moments(x, y) if sums is None else sums
            if needs_grad:
                self._backend.similarity_gradient(x, y, term.factors(sums, positions))
            return sums
        rows = max(1, BAND_CHANNELS * self._backend.batch_pixels // max(1, x[:, :, :1].numel()))
        parts = torch.split(x, rows, 2)
        bands = list(zip(parts, torch.split(y, rows, 2) if y.ndim == 4 else [y] * len(parts), strict=True))
        if sums is None:
            sums = torch.stack([term.sums(band.float(), at_least_float32(target)) for band, target in bands]).sum(0)
        if needs_grad:
            gradient = term.gradient(sums, positions)
            for band, target in bands:
                self._as_grad(band).copy_(gradient(band.float(), at_least_float32(target)))
        return sums


def _distance(
    x: Tensor, y: Tensor | None, encoded: list[Tensor], keys: str, handle: str, dtype: torch.dtype, needs_grad: bool
) -> tuple[Tensor, Tensor]:
    """Return the values and, at once, their gradient, so that autograd keeps nothing else."""
    grad_input = x.new_zeros(x.shape if needs_grad else 0)
    channels_last = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in encoded)
    targets: Mapping[str, Tensor] = dict(zip(keys.split(), channels_last, strict=True))
    loss = FusedLoss(HANDLES[handle].value, dtype, x.detach(), None if y is None else y.detach(), targets)
    with without_autocast(x):
        return loss.run(grad_input if needs_grad else None), grad_input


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
    return grad_input, None, [None] * ctx.encoded_count, None, None, None, None


_operator = define(_distance, _fake, _autograd, _setup_context)
