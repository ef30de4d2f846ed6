"""A loss as a sum of terms, written with autograd. It is the reference for `fused.py`, and runs what that cannot."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from vggnet.nn.devices import at_least_float32, half_of_free, without_autocast
from vggnet.nn.frozen import Frozen
from vggnet.nn.losses.terms import PIXELS, TARGET_PIXELS, Difference, Gram, Term, needs_ties, normalised, products
from vggnet.nn.losses.tiles import Tile, Tiler
from vggnet.nn.ops.backends import is_tracing

TERM_TEMPORARIES = 5
"""Copies of a compared map that autograd holds, at most."""

type Encoded = Mapping[str, Tensor]


class Objective:
    """A sum of terms that compare a network's features of `x` with those of a target, in tiles if memory is short.

    Images are (N, C, H, W) in [0, 1]. A term takes its target from `encoded` if its key is there, and otherwise from
    the images `y`. A target holds N images, or one for all.
    """

    def __init__(self, net: Frozen, terms: Sequence[Term], memory: int | None) -> None:
        self.net, self.terms, self.memory = net, tuple(terms), memory
        self.tiler = Tiler(net.architecture, [term.layer for term in terms])

    @property
    def layers(self) -> list[str]:
        """The layers that are compared, in the order of their first terms."""
        return list(dict.fromkeys([term.layer for term in self.terms]))

    def values(self, x: Tensor, y: Tensor | None, encoded: Encoded, mask: Tensor | None) -> Tensor:
        """Return each image's loss at each of `layers`, (layers, N)."""
        masks = self.masks(mask)

        def sums(images: slice, tile: Tile) -> list[Tensor]:
            pairs = zip(self.terms, self._pairs(x, y, encoded, images, tile), strict=True)
            with without_autocast(x):
                return [term.sums(*pair, self.mask_in(masks, term.layer, images, tile)) for term, pair in pairs]

        batches, tiles = self._split(x)
        run = _recomputed(sums, len(batches) * len(tiles))
        values = []
        for images in batches:
            by_term = zip(self.terms, *(run(images, tile) for tile in tiles), strict=True)
            values.append(self.finish([reduce(term.merge, parts) for term, *parts in by_term], x))
        return torch.cat(values, 1)

    def maps(self, x: Tensor, y: Tensor | None, encoded: Encoded) -> list[Tensor]:
        """Return each term's (N, 1, h, w) map of distances. All terms must be differences."""
        terms = [term for term in self.terms if isinstance(term, Difference)]

        def parts(images: slice, tile: Tile) -> list[Tensor]:
            return [term.map(*pair) for term, pair in zip(terms, self._pairs(x, y, encoded, images, tile), strict=True)]

        shapes = self.tiler.shapes(*x.shape[2:])
        batches, tiles = self._split(x)
        wholes = [x.new_empty(len(x), 1, *shapes[term.layer][1:]) for term in terms]
        run = _recomputed(parts, len(batches) * len(tiles))
        for images, tile in product(batches, tiles):
            for term, whole, part in zip(terms, wholes, run(images, tile), strict=True):
                tile.place(whole[images], self.tiler.strides[term.layer]).copy_(part)
        return wholes

    def encode(self, y: Tensor, terms: Sequence[Term]) -> dict[str, Tensor]:
        """Return what these terms need of a target, by their keys."""
        shapes, encoded = self.tiler.shapes(*y.shape[2:]), {}
        for term in terms:
            channels, height, width = shapes[term.layer]
            shape = (len(y), channels, channels) if isinstance(term, Gram) else (len(y), height, width, channels)
            encoded[term.key] = y.new_zeros(shape).movedim(-1, 1)
        for images, tile in product(*self._split(y)):
            features = self._features(y[images], tile, terms)
            for term in terms:
                place, maps = (
                    tile.place(encoded[term.key][images], self.tiler.strides[term.layer]),
                    features[term.layer],
                )
                if isinstance(term, Gram):
                    with without_autocast(y):
                        place.add_(products(maps) / prod(shapes[term.layer][1:]))
                else:
                    place.copy_(maps)
        if needs_ties(terms):
            encoded[TARGET_PIXELS] = y.detach().clone()
        return encoded

    def unencoded(self, encoded: Encoded) -> list[Term]:
        """Return the terms whose target must still go through the network."""
        return [term for term in self.terms if term.key not in encoded]

    def target(self, term: Term, maps: Mapping[str, Tensor], encoded: Encoded, images: slice, tile: Tile) -> Tensor:
        """Return one piece of a term's target: its encoded form, or else its layer among the target's `maps`."""
        if term.key in encoded:
            return tile.place(for_images(encoded[term.key], images), self.tiler.strides[term.layer])
        return maps[term.layer]

    def masks(self, mask: Tensor | None) -> dict[str, Tensor]:
        """Return an (N or 1, 1, H, W) mask for each layer, as the terms take it: averaged down by area."""
        if mask is None:
            return {}
        shapes = self.tiler.shapes(*mask.shape[2:])
        return {
            name: normalised(functional.adaptive_avg_pool2d(mask, shapes[name][1:]), (2, 3)) for name in self.layers
        }

    def mask_in(self, masks: Mapping[str, Tensor], layer: str, images: slice, tile: Tile) -> Tensor | None:
        """Return one piece of a layer's mask, if there are masks."""
        return tile.place(for_images(masks[layer], images), self.tiler.strides[layer]) if masks else None

    def finish(self, sums: Sequence[Tensor], x: Tensor) -> Tensor:
        """Return each image's loss at each layer, from each term's sums over all tiles."""
        shapes = self.tiler.shapes(*x.shape[2:])
        values: dict[str, Tensor] = {}
        for term, total in zip(self.terms, sums, strict=True):
            value = term.value(total, prod(shapes[term.layer][1:])).to(x.dtype)
            values[term.layer] = values[term.layer] + value if term.layer in values else value
        return torch.stack(list(values.values()))

    def budget(self, device: torch.device) -> int:
        return self.memory or half_of_free(device)

    def _pairs(
        self, x: Tensor, y: Tensor | None, encoded: Encoded, images: slice, tile: Tile
    ) -> list[tuple[Tensor, Tensor]]:
        x_maps = self._features(x[images], tile, self.terms)
        y_maps = {} if y is None else self._features(for_images(y, images), tile, self.unencoded(encoded))
        return [(x_maps[term.layer], self.target(term, y_maps, encoded, images, tile)) for term in self.terms]

    def _features(self, x: Tensor, tile: Tile, terms: Sequence[Term]) -> dict[str, Tensor]:
        maps = {PIXELS: tile.cut(x)}
        if names := [term.layer for term in terms if term.layer != PIXELS]:
            maps |= self.net.activations(maps[PIXELS], names)
        return {name: at_least_float32(tile.core(whole, self.tiler.strides[name])) for name, whole in maps.items()}

    def _split(self, x: Tensor) -> tuple[list[slice], list[Tile]]:
        """Return the batches and tiles whose autograd graphs fit the memory budget."""
        images, _, height, width = x.shape
        if self.memory is None and is_tracing():  # a graph cannot ask what is free
            return self.tiler.split(images, height, width, images * height * width)
        sizes = {name: prod(shape) for name, shape in self.tiler.shapes(height, width).items()}
        floats = sum(sizes.values()) + TERM_TEMPORARIES * sum(sizes[term.layer] for term in self.terms)
        if not torch.is_grad_enabled():
            floats //= 3
        return self.tiler.split(images, height, width, self.budget(x.device) * height * width // (floats * x.itemsize))


def for_images(target: Tensor, images: slice) -> Tensor:
    """Return the targets of some of a batch's images. A single target serves all."""
    return target if len(target) == 1 else target[images]


def _recomputed(run: Callable[[slice, Tile], list[Tensor]], pieces: int) -> Callable[[slice, Tile], list[Tensor]]:
    """Checkpoint `run` if there are several pieces, so that none keeps its activations until the backward pass."""
    return partial(checkpoint, run, use_reentrant=False) if pieces > 1 and torch.is_grad_enabled() else run
