"""Which layers the CUDA back end runs. It needs neither PyTorch nor Triton to say so."""

from vggnet.architecture import BatchNorm, Conv, Dropout, Layer, MaxPool, ReLU


def has_kernel(layer: Layer) -> bool:
    """Return whether the CUDA back end runs this layer. Of the pools, it runs only the 2x2 max-pool."""
    if isinstance(layer, MaxPool):
        return layer.halves
    if isinstance(layer, Conv):
        return layer.has_plain_window
    return isinstance(layer, BatchNorm | ReLU | Dropout)
