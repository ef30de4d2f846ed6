"""The weights that the authors of LPIPS and DISTS fitted to people's judgements, and the network that they hold for.

Both were fitted on torchvision's VGG-16. `vgg16.safetensors` has the `sample` of each of its trunk's tensors, by which
that network is recognised in any file, even at half precision.
"""

import re
import warnings
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from vggnet.architecture import build
from vggnet.errors import VGGError
from vggnet.nn.losses.terms import PIXELS
from vggnet.weights import Convention, Model, conventions

SAMPLE_SIZE = 64
MAX_ROUNDING = 5e-3
"""A sample's relative error. That of bfloat16 is at most 3.9e-3."""
LPIPS_KEY = re.compile(
    r"scaling_layer\.(?:shift|scale)|net\.slice\d\.\d+\.(?:weight|bias)|lins?\.?(\d)\.model\.\d\.weight"
)
"""The keys of the lpips package and of its copies. The group is the number of a calibrated layer."""


def channel_weights(metric: str) -> dict[str, Tensor]:
    """Return a metric's weights for each layer's channels, from the first layer to the last."""
    stored = _load(metric)
    return {PIXELS if name == "pixels" else name: stored[name] for name in sorted(stored)}


def check_model(metric: str, model: Model) -> None:
    """Refuse a network, cut at relu5_3, on which a metric's calibration would give numbers that mean nothing."""
    if model.architecture.in_channels != 3:
        raise VGGError(f"{metric.upper()} is calibrated on VGG-16, whose input has 3 channels")
    if model.architecture.layers != build("vgg16").up_to("relu5_3"):
        cause = "has other layers"
    elif not conventions.are_close(model.convention, Convention()):
        cause = "takes another input"
    elif changed := [key for key, known in _load("vgg16").items() if not _is_close(sample(model.tensors[key]), known)]:
        cause = f"has other weights, as in {min(changed).partition('.')[0]}"
    else:
        return
    raise VGGError(
        f"{metric.upper()} is calibrated on VGG-16 with torchvision's ImageNet weights, and this model {cause}: "
        "leave the model out, or compare its features with PerceptualLoss"
    )


def sample(tensor: np.ndarray[Any, Any]) -> Tensor:
    """Return values from all over a tensor."""
    return torch.from_numpy(tensor.flat[np.linspace(0, tensor.size - 1, SAMPLE_SIZE, dtype=int)])


def drop_lpips_keys(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Take the lpips package's tensors out of a checkpoint that is being loaded. It warns if they are not ours."""
    matches = (LPIPS_KEY.fullmatch(key, len(prefix)) for key in list(state) if key.startswith(prefix))
    theirs = {match: state.pop(match.string) for match in matches if match}
    if not _is_our_calibration({int(match[1]): tensor for match, tensor in theirs.items() if match[1]}):
        warnings.warn(
            f"the checkpoint's LPIPS{f' ({prefix[:-1]})' if prefix else ''} is not version 0.1 on VGG-16, "
            "which takes its place, so distances will differ",
            stacklevel=2,
        )


def _is_our_calibration(by_layer: Mapping[int, Tensor]) -> bool:
    ours = list(channel_weights("lpips").values())
    return all(
        tensor.is_meta or (index < len(ours) and _is_close(tensor.detach().flatten().cpu(), ours[index]))
        for index, tensor in by_layer.items()
    )


def _is_close(values: Tensor, known: Tensor) -> bool:
    return values.shape == known.shape and bool((values - known).norm() <= MAX_ROUNDING * known.norm())


def _load(name: str) -> dict[str, Tensor]:
    return load((files(__package__) / f"{name}.safetensors").read_bytes())
