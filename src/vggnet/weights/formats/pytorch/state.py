"""Finding the network in a state dict: its tensors, and the layers that they belong to."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from vggnet.errors import VGGError
from vggnet.utils.text import count_and_examples, in_natural_order
from vggnet.weights.formats.assembly import LayerWeights, NormWeights, get_tensor
from vggnet.weights.model import NORM_ROLES, Floats

WRAPPERS = "module", "_orig_mod"  # DataParallel's and torch.compile's
COUNTERS = "num_batches_tracked", "n_averaged", "total_ops", "total_params"  # batch norm's, AveragedModel's and thop's
BYSTANDER = re.compile(r"(?i)(^|[._])(criteri(on|a)|loss(es)?|metrics?|acc(uracy)?|(class|pos)_weights?)([._\d]|$)")
"""What is saved beside a network and takes no part in it. Shapes cannot tell: a PReLU's slopes look like a loss's."""
CALIBRATIONS = {"LPIPS": {"lin0.model.1.weight"}, "DISTS": {"alpha", "beta"}}
"""Keys that mark a loss's calibration file, which is easily mistaken for its network."""

type Weights = LayerWeights | NormWeights


def network_tensors(tensors: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the tensors that affect the network's output, without the names of the modules that held it."""
    for metric, keys in CALIBRATIONS.items():
        if keys <= tensors.keys():
            raise VGGError(f"it is {metric}'s calibration, not a network: vggnet.{metric} comes with its own copy")
    plain = {".".join(part for part in key.split(".") if part not in WRAPPERS): tensors[key] for key in tensors}
    if len(plain) < len(tensors):
        raise VGGError("it holds a network twice, with and without a wrapper's prefix such as module: save one")
    plain = _without_prefix({key: array for key, array in plain.items() if not key.endswith(COUNTERS)})
    network = {key: array for key, array in plain.items() if not BYSTANDER.search(key)}
    # A perceptual loss that was saved by itself is no bystander.
    return _without_prefix(network) if any(array.ndim == 4 for array in network.values()) else plain


def _without_prefix(tensors: dict[str, Floats]) -> dict[str, Floats]:
    """Return the tensors without the names of the modules that hold every layer."""
    levels = zip(*(key.split(".")[:-2] for key in tensors), strict=False)
    length = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {key.split(".", length)[-1]: array for key, array in tensors.items()}


def group_layers(tensors: Mapping[str, Floats]) -> list[Weights]:
    """Return the layers in the order of their tensors. Refuse a tensor that belongs to none."""
    layers: list[Weights] = []
    used = set()
    for name in dict.fromkeys(key.rpartition(".")[0] for key in tensors):
        weight, bias = tensors.get(f"{name}.weight"), tensors.get(f"{name}.bias")
        if f"{name}.running_mean" in tensors or f"{name}.running_var" in tensors:
            layers.append(NormWeights(name, [get_tensor(tensors, f"{name}.{role}") for role in NORM_ROLES]))
        elif weight is not None and weight.ndim == 1 and bias is not None:
            raise VGGError(f"its layer {name} is a norm without running statistics, and vggnet has only batch norm")
        elif bias is not None or (weight is not None and weight.ndim > 1):
            layers.append(LayerWeights(name, get_tensor(tensors, f"{name}.weight"), bias))
        else:
            continue
        used |= {f"{name}.{role}" for role in NORM_ROLES}
    if not any(map(is_conv, layers)):
        raise VGGError(
            f"it has no 2D convolution, so it is not a VGG; its tensors are {count_and_examples(list(tensors))}"
        )
    if extra := tensors.keys() - used:
        raise VGGError(f"it has tensors with no place in a VGG: {count_and_examples(sorted(extra))}")
    return layers


def is_conv(layer: Weights) -> bool:
    return isinstance(layer, LayerWeights) and layer.weight.ndim == 4


def by_name[Layer: Weights](layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers sorted by their names, with numbers compared by value."""
    named = {layer.name: layer for layer in layers}
    return [named[name] for name in in_natural_order(named)]


def are_numbered(layers: Sequence[Weights]) -> bool:
    """Return whether the names differ only in their numbers, which then give the layers' order."""
    return len({re.sub(r"\d+", "0", layer.name) for layer in layers}) <= 1
