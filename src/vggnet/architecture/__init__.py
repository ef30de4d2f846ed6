"""Architectures as data. Standard library only."""

from vggnet.architecture.catalog import Variation, build, canonical_name
from vggnet.architecture.layers import (
    LRN,
    BatchNorm,
    Conv,
    Dropout,
    FullyConnected,
    Layer,
    MaxPool,
    ReLU,
    Shape,
    Window,
)
from vggnet.architecture.stack import Architecture

__all__ = [
    "LRN",
    "Architecture",
    "BatchNorm",
    "Conv",
    "Dropout",
    "FullyConnected",
    "Layer",
    "MaxPool",
    "ReLU",
    "Shape",
    "Variation",
    "Window",
    "build",
    "canonical_name",
]
