"""Loads the models of a task, each with its back end, its test protocol and the layer that the task reads."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from vggnet.architecture import Architecture
from vggnet.architecture.geometry import smallest_input
from vggnet.engine.backend import PRECISIONS
from vggnet.errors import VGGError, check_choice
from vggnet.images import PixelRange, check_channels, checked_range
from vggnet.images.protocols import Protocol
from vggnet.tasks.backends import TaskBackend, task_backend_for
from vggnet.weights import HoldsModel, Label, Model, Source, open_model
from vggnet.weights.fusion import fused
from vggnet.weights.model import as_labels
from vggnet.weights.task import Task, Thresholds

if TYPE_CHECKING:
    from torch import nn

    from vggnet.nn.network import NetworkBase

type AnyModel = Source | HoldsModel | nn.Module
"""A pretrained name, a file, one of our networks or a torchvision VGG."""
type Models = AnyModel | Sequence[AnyModel]
"""A name or file written as `vgg16@256,384` has its own scales."""
type LayerChoice = str | Callable[[Architecture], str]
"""A layer's name, or a function that picks one for each architecture."""


class InferenceOptions(TypedDict, total=False):
    """The keywords that tasks share. One that is missing or None comes from the protocol, or from the model's file."""

    protocol: str | None
    scales: int | Sequence[int] | None
    mirror: bool | None
    threads: int | None
    device: str | None
    precision: str | None
    convention: str | None
    pixel_range: PixelRange | None


class Member(NamedTuple):
    """One model of an ensemble."""

    name: str
    model: Model
    """A snapshot, so later changes to a live network do not reach it."""
    backend: TaskBackend
    precision: str
    protocol: Protocol
    layer: str
    """The layer whose output the task reads."""

    @property
    def predicts_boxes(self) -> bool:
        return self.model.architecture.regression != "none"


def open_for_images(source: AnyModel, convention: str | None) -> Model:
    """Return a task's model, unless no image can feed it. Only another library's module imports PyTorch."""
    if isinstance(source, str | os.PathLike | HoldsModel):
        model = open_model(source, convention)
    else:
        from vggnet.nn.from_module import open_any

        model = open_any(source, convention)
    check_channels(model.architecture)
    return model


def load_member(source: AnyModel, options: InferenceOptions, layer: LayerChoice, default_protocol: str) -> Member:
    """Open a model, and check that its protocol's scales are large enough for the layer."""
    if isinstance(source, str) and (match := re.fullmatch(r"(.+)@(\d+(?:,\d+)*)", source)):
        source = match[1]
        options = options | {"scales": [int(scale) for scale in match[2].split(",")]}
    model = open_for_images(source, options.get("convention"))
    architecture = model.architecture
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name = path or architecture.name
    protocol = _choose_protocol(model, options, default_protocol)
    if architecture.image_width and protocol.name != "center":
        raise VGGError(
            f"{name} takes oblong images of {architecture.size}x{architecture.image_width}, which only the protocol "
            f"center gives, not {protocol.name}"
        )
    layer = layer(architecture) if callable(layer) else layer
    layers = architecture.up_to(layer)
    min_scale = smallest_input(layers) if protocol.name == "dense" else architecture.shorter_side
    if min(protocol.scales) < min_scale:
        raise VGGError(f"a scale of {min(protocol.scales)} is too small: {name} needs at least {min_scale} here")
    if layers[-1] in architecture.trunk_layers:
        model = model.trunk  # so that the head, which is most of the weights, is never read
    snapshot = fused(model).snapshot(copy=path is None)  # a live network's weights may change
    precision = check_choice("precision", options.get("precision") or "float32", PRECISIONS)
    backend = task_backend_for(snapshot, options.get("device"), precision)
    return Member(name, snapshot, backend, precision, protocol, layer)


def _choose_protocol(model: Model, options: InferenceOptions, default: str) -> Protocol:
    """Return the model's own protocol, or else the one named `default`, with the options applied."""
    size = model.architecture.shorter_side
    protocol = model.protocol or replace(Protocol.named(default, size), mirror=False)
    if name := options.get("protocol"):
        named = Protocol.named(name, size)
        default_scales = protocol.scales if protocol.inferred else named.scales
        protocol = replace(protocol, name=named.name, scales=default_scales, mirror=named.mirror, inferred=False)
    elif protocol.inferred:
        protocol = replace(protocol, name=default, inferred=False)
    if (scales := options.get("scales")) is not None:
        protocol = replace(protocol, scales=tuple(np.ravel(scales).tolist()))
    if (mirror := options.get("mirror")) is not None:
        protocol = replace(protocol, mirror=mirror)
    if (pixel_range := options.get("pixel_range")) is not None:
        protocol = replace(protocol, pixel_range=pixel_range)
    return protocol


def choose_pixel_range(network: NetworkBase, pixel_range: PixelRange | None) -> PixelRange | None:
    """Return `pixel_range`, or else the one that the model records. This is for tasks that have no protocol."""
    if pixel_range is not None:
        return checked_range(pixel_range)
    return network.protocol.pixel_range if network.protocol else None


def shared_labels(members: Sequence[Member]) -> tuple[Label, ...]:
    """Return the first member's labels. The others must have its task, and its classes by name or by alias."""
    first = members[0]
    labels, task = _labels(first), first.model.task.name
    if len(labels) == 1 and task == "classify" and not first.predicts_boxes:
        raise VGGError(f"{first.name} gives a single score, so it cannot rank classes: run it with vggnet.load")
    for member in members[1:]:
        if (other := member.model.task.name) != task:
            raise VGGError(f"the task of {first.name} is {task} and that of {member.name} is {other}: run them apart")
        if len(_labels(member)) != len(labels) or not all(map(_is_same_class, labels, _labels(member), strict=True)):
            raise VGGError(f"{first.name} and {member.name} have different classes, so they cannot be fused")
    return labels


def shared_task(members: Sequence[Member], thresholds: Thresholds | None = None) -> Task:
    """Return the task of members with `shared_labels`. What they store must agree, unless `thresholds` overrides it."""
    names = [label.name for label in _labels(members[0])]
    tasks = []
    for member in members:
        shared_name = {label.name: name for label, name in zip(_labels(member), names, strict=True)}
        stored = tuple((shared_name.get(label, label), value) for label, value in member.model.task.thresholds)
        tasks.append(replace(member.model.task, thresholds=stored).with_thresholds(thresholds, names))
        if differing := set(tasks[0].thresholds) ^ set(tasks[-1].thresholds):
            label, _ = min(differing)
            raise VGGError(
                f"{members[0].name} and {member.name} differ in their threshold for {label!r}: "
                f"choose one with --threshold {label}=P, or remove it with {label}=none"
            )
    return tasks[0]


def _labels(member: Member) -> tuple[Label, ...]:
    return member.model.labels or as_labels(range(member.model.architecture.class_count))


def _is_same_class(a: Label, b: Label) -> bool:
    return a.name in (b.name, *b.aliases) or b.name in a.aliases
