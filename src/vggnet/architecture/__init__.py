"""Architectures as data: the layer types, the named networks, their variations and files. Standard library only."""

from vggnet.architecture.architecture import Architecture as Architecture
from vggnet.architecture.catalog import build as build
from vggnet.architecture.catalog import canonical_name as canonical_name
from vggnet.architecture.file_format import resolve as resolve
from vggnet.architecture.layers import LRN as LRN
from vggnet.architecture.layers import AveragePool as AveragePool
from vggnet.architecture.layers import BatchNorm as BatchNorm
from vggnet.architecture.layers import BranchedConv as BranchedConv
from vggnet.architecture.layers import Conv as Conv
from vggnet.architecture.layers import Dropout as Dropout
from vggnet.architecture.layers import FullyConnected as FullyConnected
from vggnet.architecture.layers import GlobalMaxPool as GlobalMaxPool
from vggnet.architecture.layers import GlobalPool as GlobalPool
from vggnet.architecture.layers import L2Pool as L2Pool
from vggnet.architecture.layers import Layer as Layer
from vggnet.architecture.layers import MaxPool as MaxPool
from vggnet.architecture.layers import Pool as Pool
from vggnet.architecture.layers import ReLU as ReLU
from vggnet.architecture.layers import Shape as Shape
from vggnet.architecture.layers import Window as Window
from vggnet.architecture.variation import Variation as Variation
