"""Random chains of layers, with every setting that a layer has."""

from hypothesis import strategies as st

from vggnet.architecture import (
    LRN,
    Architecture,
    AveragePool,
    BatchNorm,
    Conv,
    Dropout,
    FullyConnected,
    GlobalMaxPool,
    GlobalPool,
    MaxPool,
    ReLU,
)
from vggnet.architecture.geometry import smallest_input
from vggnet.architecture.layers import PADDING_MODES

HEADS = (
    [],
    [FullyConnected],
    [FullyConnected, ReLU, Dropout, FullyConnected],
    [FullyConnected, BatchNorm, ReLU, FullyConnected],
)


@st.composite
def architectures(draw, plain=(ReLU, BatchNorm, LRN, Dropout), pools=(GlobalPool, GlobalMaxPool), inputs=(3, 1, 2, 4)):
    """`plain` are the layers without a window, `pools` the global ones, and `inputs` the image's channels."""
    trunk = draw(st.lists(st.sampled_from([Conv, Conv, MaxPool, AveragePool, *plain]), max_size=5))
    pool = draw(st.sampled_from([[], [], *([kind] for kind in pools), *([kind, BatchNorm] for kind in pools)]))
    in_channels = channels = draw(st.sampled_from(inputs))
    layers = []
    for number, kind in enumerate([Conv, *trunk, *pool, *draw(st.sampled_from(HEADS))]):
        fields = {"rate": draw(st.sampled_from([0, 0.5]))} if kind is Dropout else {}
        if kind in (Conv, FullyConnected, MaxPool, AveragePool) and not (pool and kind is FullyConnected):
            fields = draw(_windows(kind))
        if kind in (Conv, FullyConnected):
            groups = draw(st.sampled_from([count for count in (1, 2, 3) if channels % count == 0]))
            channels = groups * draw(st.integers(1, 3))
            fields |= {"channels": channels, "groups": groups, "bias": draw(st.booleans())}
        layers.append(kind(f"layer{number}", **fields))
    size = smallest_input(layers) + draw(st.integers(0, 9))
    return Architecture("generated", tuple(layers), size, in_channels=in_channels)


@st.composite
def _windows(draw, kind):
    kernel = draw(st.integers(1, 7 if kind is AveragePool else 4))
    stride = draw(st.integers(1, 1 if kind is FullyConnected else 3))
    if kind in (MaxPool, AveragePool):
        padding = draw(st.integers(0, kernel // 2))
        return {"kernel": kernel, "stride": stride, "padding": padding, "round_up": draw(st.booleans())}
    dilation = draw(st.sampled_from([1, 1, 2, 3]))
    padding, extra = draw(st.integers(0, kernel // 2 * dilation)), draw(st.sampled_from([0, 0, 1]))
    mode = draw(st.sampled_from(PADDING_MODES)) if padding or extra else "zeros"
    window = {"kernel": kernel, "stride": stride, "padding": padding}
    return window | {"dilation": dilation, "extra_padding": extra, "padding_mode": mode}
