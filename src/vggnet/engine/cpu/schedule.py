"""How a convolution is cut into tiles and tasks."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from vggnet.architecture import Conv, Shape
from vggnet.engine.cpu.kernels.memory import pieces, share
from vggnet.engine.cpu.target import PANEL, ROWS
from vggnet.engine.cpu.toom_cook import TILES

K = dict(TB=100_000, MINB=24, SW=2_400_000, MAXT=128, force=None, SB=512)


def best_tile(conv: Conv, inputs: int, output: Shape, pool: bool) -> int:
    if K["force"]: return K["force"](conv, output, pool)
    def cost(tile: int) -> float:
        tiles = pieces(output.height, tile) * pieces(output.width, tile)
        products = inputs * conv.channels * (tiles + 5)
        transforms = 8 * (inputs + conv.channels) * tiles
        separate_pool = 8 * output.channels * output.height * output.width if pool and tile % 2 else 0
        return (tile + conv.kernel - 1) ** 2 * (products + transforms) + separate_pool

    return min(TILES[conv.kernel], key=cost)


class Pass(NamedTuple):
    first_tile: int
    tiles: int
    blocks: int
    bands: int
    shares_weights: bool


def passes(span: int, inputs: int, outputs: int, tiles: int, threads: int) -> Iterator[Pass]:
    panels = pieces(outputs, PANEL)
    if tiles > outputs and span * span * inputs * outputs <= K["SW"]:
        block = max(K["MINB"], K["TB"] // (span * span * inputs) // ROWS * ROWS)
        blocks = min(tiles, pieces(pieces(tiles, block), threads) * threads)
        yield Pass(0, tiles, blocks, 1, True)
        return
    count = pieces(tiles, K["MAXT"])
    for index in range(count):
        first, length = share(tiles, count, index)
        yield Pass(first, length, min(pieces(threads, panels), length), panels, False)
