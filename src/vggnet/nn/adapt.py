"""Fits a trained model to other classes, or to an input with other channels."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from vggnet.architecture import BranchedConv, Conv, resolve
from vggnet.errors import VGGError
from vggnet.nn.init import PAPER_STD
from vggnet.weights import Convention, Label, Model, Task


def with_classes(model: Model, count: int | None, labels: tuple[Label, ...]) -> Model:
    """Return the model for `count` classes, or for these labels. Another number gets an untrained output layer."""
    if count is None and not labels:
        return model
    architecture = resolve(model.architecture, classes=len(labels) if count is None else count)
    if architecture == model.architecture:
        task = model.task.renamed(model.names, (label.name for label in labels))
        return replace(model, labels=labels or model.labels, task=task)
    if count is None and not model.labels:  # the labels may have been meant to name its own classes
        warnings.warn(
            f"the model has {model.architecture.class_count} classes, so {len(labels)} labels give it an untrained "
            f"output layer: if you mean that, pass classes={len(labels)} too",
            stacklevel=3,
        )
    assert architecture.output_conv
    name, shapes = architecture.output_conv.name, architecture.tensor_shapes
    tensors = dict(model.tensors)
    for key, shape in shapes.items():
        if key == f"{name}.weight":
            tensors[key] = torch.randn(shape, dtype=torch.float32, device="cpu").mul_(PAPER_STD).numpy()
        elif shape != tensors[key].shape:  # its bias, and any batch norm after it
            is_scale = key.endswith((".weight", ".running_var"))
            tensors[key] = np.full(shape, is_scale, np.float32)
    return replace(model, architecture=architecture, tensors=tensors, labels=labels, task=Task())


def with_in_channels(model: Model, count: int) -> Model:
    """Return the model for an input of `count` channels.

    Channels beyond a colour image's start with no weight. Otherwise the model sees the mean of the new channels in each
    of its old ones, so a grey image gives what its RGB copy gave. That fails only where a filter reaches the padding,
    which has the mean's colour, since no grey stands for that.
    """
    architecture = resolve(model.architecture, in_channels=count)
    if architecture == model.architecture:
        return model
    first, old = architecture.layers[0], model.convention
    if not (isinstance(first, Conv) and first.groups == 1):
        raise VGGError(f"in_channels adapts a first layer that is a convolution without groups, unlike {first.name}")

    before, new = len(old.mean), old.for_channels(count)
    mix = np.full((before, count), 1 / count)  # the old image, from the new one
    if count > before > 1:
        mix, new = np.eye(before, count), Convention(old.mean + new.mean[before:], old.std + new.std[before:])
    # The old normalised input is `scale` times the new one, plus `shift`.
    scale = mix * np.array(new.std) / np.array(old.std)[:, None]
    shift = (mix @ np.array(new.mean) - old.mean) / old.std

    tensors = dict(model.tensors)

    def adapt(conv: str, offset: str, sign: int) -> None:
        weight = tensors[f"{conv}.weight"]
        tensors[f"{conv}.weight"] = np.einsum("ochw,cn->onhw", weight, scale).astype(np.float32, order="C")
        tensors[offset] = (tensors.get(offset, 0) + sign * (weight.sum(axis=(2, 3)) @ shift)).astype(np.float32)

    if isinstance(first, BranchedConv):
        if first.branches(before) != first.branches(count) or not all(first.branches(count).values()):
            raise VGGError(f"{first.name} passes its input on, so its channels cannot change: fuse the network first")
        for branch in first.branches(count):
            adapt(f"{first.name}.{branch}.conv", f"{first.name}.{branch}.norm.running_mean", -1)
    else:
        adapt(first.name, f"{first.name}.bias", 1)
        architecture = replace(architecture, layers=(replace(first, bias=True), *architecture.layers[1:]))
    return replace(model, architecture=architecture, tensors=tensors, convention=new)
