"""The kernels' arguments. A job is a record of 64-bit integers, in which addresses and strides count floats."""

from typing import NamedTuple, Self

from vggnet.architecture import Shape
from vggnet.engine.cpu.runtime.target import LANES, PANEL, round_up

type Address = int
"""A place in memory, or in one of a program's buffers. Zero means none."""


def map_strides(shape: Shape, multiple: int = PANEL) -> tuple[int, int, int, int]:
    """Return the strides of (N, C, H, W) maps as the engine stores them: channels last, padded to a multiple.

    >>> map_strides(Shape(channels=3, height=2, width=5), multiple=16)
    (160, 1, 80, 16)
    """
    pixel_stride = round_up(shape.channels, multiple)
    return shape.height * shape.width * pixel_stride, 1, shape.width * pixel_stride, pixel_stride


class Map(NamedTuple):
    """A batch of feature maps in memory. The engine's own have a `channel_stride` of 1, but for views to copy."""

    address: Address
    images: int
    channels: int
    height: int
    width: int
    image_stride: int
    channel_stride: int
    row_stride: int
    pixel_stride: int

    @classmethod
    def dense(cls, address: Address, images: int, shape: Shape, multiple: int = PANEL) -> Self:
        """Describe maps that have `map_strides`."""
        return cls(address, images, *shape, *map_strides(shape, multiple))

    @property
    def rows(self) -> int:
        return self.images * self.height

    @property
    def shape(self) -> Shape:
        return Shape(self.channels, self.height, self.width)

    @property
    def has_whole_vectors(self) -> bool:
        """Whether a kernel can read it in place, even if it is a caller's array with no padding at its end."""
        return self.channel_stride == 1 and self.channels % LANES == 0

    def slice_rows(self, top: int, count: int) -> Self:
        return self._replace(address=self.address + top * self.row_stride, height=count)

    def crop(self, top: int, left: int, height: int, width: int, step: int = 1) -> Self:
        """Return `height` by `width` pixels that lie `step` apart."""
        address = self.address + top * self.row_stride + left * self.pixel_stride
        row, pixel = step * self.row_stride, step * self.pixel_stride
        return self._replace(address=address, height=height, width=width, row_stride=row, pixel_stride=pixel)

    def slice_channels(self, first: int, count: int) -> Self:
        return self._replace(address=self.address + first * self.channel_stride, channels=count)

    def image(self, index: int) -> Self:
        return self._replace(address=self.address + index * self.image_stride, images=1)


class Epilogue(NamedTuple):
    """The last thing done to a value: `x * scale[channel] + shift[channel]`, and then ReLU if `relu`."""

    scale: Address
    shift: Address
    relu: int

    def from_channel(self, first: int) -> Self:
        return self._replace(scale=self.scale + first, shift=self.shift + first)


NO_MAP = Map.dense(0, 0, Shape(0, 0, 0))
NO_EPILOGUE = Epilogue(0, 0, 0)


class AffineJob(NamedTuple):
    """A copy that applies an epilogue."""

    input: Map
    output: Map
    epilogue: Epilogue
    accumulate: int  # whether the result is added to the output


class SwapLayoutJob(NamedTuple):
    """A copy from channels last to planes, or back. Neither map has gaps between its rows."""

    input: Map
    output: Map


class ReluMaskJob(NamedTuple):
    """A ReLU's output or its gradient, and the bits that say which values it passed."""

    maps: Map
    mask: Map  # its channels are groups of MASK_GROUP bits, which follow one another along a row


class PoolWindow(NamedTuple):
    """What a pool does with its window."""

    kernel: int
    stride: int
    padding: int
    weights: Address = 0  # of an average, as [kernel][kernel]; a max-pool has none
    is_l2: int = 0  # whether it is the root of the average of squares


class PoolJob(NamedTuple):
    """A pool of any kind. Only a max-pool that saves for the backward pass has hashes and winners."""

    input: Map
    output: Map
    window: PoolWindow
    hashes: Map  # of the input's receptive fields
    winners: Map  # a byte for each output: its winner's place in the window


class PoolGradientJob(NamedTuple):
    """A pool's backward pass."""

    grad_output: Map
    grad_input: Map
    window: PoolWindow
    saved_input: Map  # of an L2 pool
    saved_output: Map  # an L2 pool's output, or a max-pool's winners
    accumulate: int


class HashJob(NamedTuple):
    """A hash of each window."""

    input: Map
    output: Map  # one channel
    kernel: int
    stride: int
    padding: int


class LrnJob(NamedTuple):
    """Local response normalisation."""

    input: Map
    output: Map
    size: int
    constants: Address  # k, alpha and beta


class LrnGradientJob(NamedTuple):
    """The backward pass of local response normalisation."""

    grad_output: Map
    grad_input: Map
    forward: LrnJob  # whose input is the copy on the tape


class PackJob(NamedTuple):
    """A transposition of weights into panels, or back."""

    plain: Address  # weights whose input channels follow one another, at least within each run of PANEL
    packed: Address  # as in ConvJob
    outputs: int
    output_stride: int
    inputs: int
    input_panel_stride: int
    taps: int = 1
    tap_stride: int = 0
    panel_width: int = PANEL
    unpack: int = 0  # whether `plain` is the one that is written


class RoundJob(NamedTuple):
    """A copy of weights in wide panels to bfloat16."""

    input: Address
    output: Address
    rows: int  # of WIDE_PANEL weights


class CompareJob(NamedTuple):
    """A weighted distance between two maps."""

    x: Map
    y: Map
    kind: int
    weights: Address  # one for each channel, and then Charbonnier's squared epsilon
    totals: Address  # a float64 for each row
    needs_grad: int  # whether the gradient overwrites `x`
    tied: Map  # one channel, nonzero where the two may have seen the same input
    mask: Map  # one channel, with each pixel's weight


class SimilarityJob(NamedTuple):
    """A pass of DISTS over two maps that have whole vectors."""

    x: Map
    y: Map
    mask: Map  # one channel, with each pixel's weight
    table: Address  # the moments that it writes, or the factors that it reads


class ConvJob(NamedTuple):
    """A convolution without groups, by any method.

    Winograd's method takes a run of cells, which are numbered across rows, then down, then through the images. A cell
    is one tile, or two by two where tiles of an odd side would cut through the pool's windows.
    """

    input: Map
    output: Map
    epilogue: Epilogue
    weights: Address  # [output panel][input channel][kernel][kernel][panel_width]
    kernel: int
    stride: int
    padding: int
    panel_width: int = PANEL
    blocks: int = 1  # the output positions or cells are split into this many, and a task takes one
    shared: Address = 0  # what an earlier step has prepared: lists of nonzero inputs, or a transformed operand
    pool: int = 0  # whether a 2x2 max-pool follows, in Winograd's method or a stem

    # Only the sparse method has these.
    bfloat16: int = 0  # whether the weights are rounded to that. Packed ones then take half the space.
    unpacked: int = 0  # whether `weights` is instead a table: for each LANES outputs, their byte address as an int64

    # Only Winograd's method has the rest.
    scales: Address = 0  # for products in integers: the weights', as [panel][channel block][product][PANEL]
    tile: int = 0  # outputs along a tile's side
    cell: int = 1  # tiles along a cell's side
    cells_across: int = 0
    cells_down: int = 0
    cells: int = 0
    first_cell: int = 0
    keeps_weights: int = 0  # whether the weights stay transformed, and a task takes all panels; else the inputs do

    def slice_cell_rows(self, first: int, count: int) -> Self:
        return self._replace(first_cell=first * self.cells_across, cells=count * self.cells_across)


NO_CONV = ConvJob(NO_MAP, NO_MAP, NO_EPILOGUE, weights=0, kernel=0, stride=0, padding=0)


class WinogradJob(NamedTuple):
    """A convolution by Winograd's method. If it has a stem, it makes its own input, and that map is never stored."""

    conv: ConvJob
    stem: ConvJob
    relu_mask: Map  # where the stem saves it, if anywhere


class ConvGradientJob(NamedTuple):
    """The gradient of a convolution's input."""

    grad_output: Map
    grad_input: Map
    weights: Address  # as in ConvJob
    kernel: int
    stride: int
    padding: int


class WeightGradientJob(NamedTuple):
    """One pass of the weights' gradient, over a run of tiles."""

    conv: ConvJob  # with grad_output for its output, and for its weights their gradient, once for each block
    shared_grad_output: Address  # where that lies transformed


class BatchNormJob(NamedTuple):
    """A pass that sums `g` and `g * d` for each channel, and writes `g * grad_scale + d * input_scale + offset`.

    `d` is `input - mean`. `g` is `grad_output - centre`, or zero where `relu` and `input * scale + shift <= 0`.
    """

    grad_output: Map
    input: Map
    grad_input: Map  # or none, for the sums alone
    factors: Address  # [each of pointwise.FACTORS][padded channel]
    relu: int
    sums: Address  # [task][2][padded channel]
    tasks: int
