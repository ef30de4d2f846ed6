"""Reading RepVGG's state dicts, under their authors' keys or timm's, with branches or fused."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from vggnet.architecture import Architecture, BranchedConv, FullyConnected, Layer, build
from vggnet.architecture.catalog import REPVGGS, RepVGG
from vggnet.errors import VGGError
from vggnet.utils.text import count_and_examples
from vggnet.weights.conventions import TORCHVISION, InputSpec
from vggnet.weights.formats.assembly import check_shape, get_tensor, make_model
from vggnet.weights.model import Floats, Model


class KeyScheme(NamedTuple):
    """How another library names a RepVGG's tensors."""

    stem: str
    stage: Callable[[int], str]
    """Gives their name for our block 2, 3, 4 or 5."""
    parts: Mapping[str, str]
    """Their names for our branches, and for the one convolution that they fuse into."""
    output: str

    def key(self, our_key: str) -> str:
        """Return their key for one of ours.

        >>> TIMM.key("conv3_1.point.norm.bias")
        'stages.1.0.conv_1x1.bn.bias'
        """
        layer, *parts, role = our_key.split(".")
        if layer == "fc8":
            return f"{self.output}.{role}"
        block, position = map(int, layer.removeprefix("conv").split("_"))
        place = self.stem if block == 1 else f"{self.stage(block)}.{position - 1}"
        inner = [] if len(parts) < 2 or parts[0] == "identity" else [parts[1].replace("norm", "bn")]
        return ".".join([place, self.parts[parts[0] if parts else "fused"], *inner, role])


OFFICIAL = KeyScheme(
    stem="stage0",
    stage=lambda block: f"stage{block - 1}",
    parts={"full": "rbr_dense", "point": "rbr_1x1", "identity": "rbr_identity", "fused": "rbr_reparam"},
    output="linear",
)
TIMM = KeyScheme(
    stem="stem",
    stage=lambda block: f"stages.{block - 2}",
    parts={"full": "conv_kxk", "point": "conv_1x1", "identity": "identity", "fused": "reparam_conv"},
    output="head.fc",
)


def without_holder(tensors: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the tensors without the name of a module, such as `backbone`, that holds the stem and not the head."""
    matches = (re.match(rf"((?:\w+\.)*?)({OFFICIAL.stem}|{TIMM.stem})\.", key) for key in tensors)
    holder = next((match[1] for match in matches if match), "")
    return {key.removeprefix(holder): array for key, array in tensors.items()}


def find_scheme(tensors: Mapping[str, Floats]) -> KeyScheme | None:
    """Return the scheme of these keys, or None unless they are a RepVGG's."""
    for scheme in (OFFICIAL, TIMM):
        if any(key.startswith(tuple(f"{scheme.stem}.{part}." for part in scheme.parts.values())) for key in tensors):
            return scheme
    return None


def from_state_dict(tensors: Mapping[str, Floats], scheme: KeyScheme, stated: InputSpec | None) -> Model:
    """Return the RepVGG in a state dict. Unless another input is stated, it takes torchvision's."""
    if any(re.search(r"\.(se|attn)\.", key) for key in tensors):
        raise VGGError("it is a RepVGG with squeeze-and-excitation, such as D2se, which is not a plain stack")
    architecture = _infer_architecture(tensors, scheme)
    shapes = {key: shape for key, shape in architecture.tensor_shapes.items() if shape}
    arrays = {}
    for key, shape in shapes.items():
        array = get_tensor(tensors, scheme.key(key))
        check_shape(f"the tensor {scheme.key(key)}", array, shape[:2] if key == "fc8.weight" else shape)
        arrays[key] = array.reshape(shape)
    if extra := tensors.keys() - set(map(scheme.key, shapes)):
        raise VGGError(f"it has tensors with no place in a RepVGG: {count_and_examples(sorted(extra))}")
    spec = stated or TORCHVISION
    return make_model(replace(architecture, size=spec.size or architecture.size), arrays, spec)


def _infer_architecture(tensors: Mapping[str, Floats], scheme: KeyScheme) -> Architecture:
    """Return the architecture that the keys and shapes show, under its published name if it has one."""
    is_fused = scheme.key("conv1_1.weight") in tensors
    blocks = [1, *(_block_length(tensors, scheme.stage(block)) for block in range(2, 6))]
    template = RepVGG(blocks, a=1, b=1).architecture("repvgg")
    channels = 3
    has_head = any(key.startswith(f"{scheme.output}.") for key in tensors)
    layers: list[Layer] = []
    for layer in template.layers if has_head else template.trunk_layers:
        if isinstance(layer, BranchedConv | FullyConnected):
            part = "" if is_fused or isinstance(layer, FullyConnected) else ".full.conv"
            outputs, inputs = (*get_tensor(tensors, scheme.key(f"{layer.name}{part}.weight")).shape, 0, 0)[:2]
            groups = channels // inputs if inputs and channels % inputs == 0 and layer.kernel > 1 else 1
            layer = replace(layer, channels=outputs, groups=groups)
            channels = outputs
        layers.append(layer)
    architecture = template.with_layers(layers)
    name = next((name for name in REPVGGS if build(name).trunk_layers == architecture.trunk_layers), "repvgg")
    architecture = replace(architecture, name=name)
    return architecture.fused if is_fused else architecture


def _block_length(tensors: Mapping[str, Floats], stage: str) -> int:
    """Return the number of layers in a block, from the highest index in its keys."""
    places = (re.match(rf"{re.escape(stage)}\.(\d{{1,3}})\.", key) for key in tensors)
    return 1 + max((int(place[1]) for place in places if place), default=0)
