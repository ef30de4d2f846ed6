"""PyTorch's state dicts, which hold tensors and do not say what lies between them.

`pickles` takes the tensors out of a file, and `state` groups them into layers. `fitting` puts those into an
architecture that the user gives. Without one, `layouts` and `repvgg` read the layouts that they know.
`torchvision` writes a state dict.
"""

from collections.abc import Mapping
from pathlib import Path

from vggnet.architecture import Architecture
from vggnet.errors import VGGError
from vggnet.weights.conventions import InputSpec
from vggnet.weights.formats.pytorch import fitting, layouts, pickles, repvgg, state
from vggnet.weights.model import Floats, Model


def read(path: Path, stated: InputSpec | None, architecture: Architecture | None = None) -> Model:
    """Return the model in a file that `torch.save` wrote."""
    return from_state_dict(pickles.read_tensors(path), stated, architecture, path)


def from_state_dict(
    tensors: Mapping[str, Floats], stated: InputSpec | None, architecture: Architecture | None, path: Path | None = None
) -> Model:
    """Return the model in a state dict.

    `path` is that of a file from `torch.save`. It keeps the tensors' order, unlike safetensors, and its hash may tell
    the input.
    """
    tensors = state.network_tensors(tensors)
    if scheme := repvgg.find_scheme(unwrapped := repvgg.without_holder(tensors)):
        if architecture:
            raise VGGError("it is a RepVGG, whose keys tell its layers: leave the architecture out")
        return repvgg.from_state_dict(unwrapped, scheme, stated)
    layers = state.group_layers(tensors)
    if architecture:
        return fitting.fit(architecture, layers, stated, is_ordered=bool(path))
    return layouts.recognise(layers, stated, path)
