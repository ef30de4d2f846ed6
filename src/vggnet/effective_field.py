"""The effective receptive field (Luo et al., arXiv 1701.04128): where a unit's gradient lies, on real photos."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vggnet import images
from vggnet.analysis.text import Report, format_table, paragraphs, wrap
from vggnet.architecture import Architecture, Conv, GlobalPool
from vggnet.architecture.geometry import ReceptiveField, receptive_field, smallest_input
from vggnet.architecture.layers import check_square_kernels
from vggnet.errors import PictureError, VGGError
from vggnet.images import Picture, PixelRange
from vggnet.images.protocols import Pixels, usual_scale
from vggnet.nn.devices import find_device
from vggnet.nn.factory import load
from vggnet.nn.network import NetworkBase
from vggnet.utils.text import format_count
from vggnet.weights import Source

MASS = 0.9
"""The share of the gradient that the effective field holds."""
MAX_FIELD = 1024


@dataclass(frozen=True, eq=False)
class EffectiveField:
    """One layer's measurement."""

    layer: str
    influence: NDArray[np.float64]
    """Each pixel's share of the gradient's magnitude, as (theoretical, theoretical)."""

    @property
    def theoretical(self) -> int:
        """The side of the receptive field."""
        return len(self.influence)

    @property
    def effective(self) -> int:
        """The side of the smallest centred square that holds `MASS` of the influence."""
        side = self.theoretical
        for margin in reversed(range((side + 1) // 2)):
            if self.influence[margin : side - margin, margin : side - margin].sum() >= MASS:
                break
        return side - 2 * margin


@dataclass(frozen=True, repr=False, eq=False)
class EffectiveFields(Report):
    """What `effective_fields` returns: each layer's field, averaged over the photos."""

    name: str
    fields: tuple[EffectiveField, ...]
    photos: int
    example: NDArray[np.uint8]
    """The first photo's central square, at the scale of the fields."""
    unreadable: list[tuple[Picture, str]]
    """The photos that were skipped, each with the cause."""
    mass: ClassVar[float] = MASS

    def to_data(self) -> dict[str, Any]:
        layers = [
            {"name": field.layer, "receptive_field": field.theoretical, "effective_field": field.effective}
            for field in self.fields
        ]
        return {"name": self.name, "photos": self.photos, "mass": MASS, "layers": layers}

    def __str__(self) -> str:
        sides = ((field.layer, field.theoretical, field.effective) for field in self.fields)
        rows = ((layer, str(whole), str(part), f"{(part / whole) ** 2:.0%}") for layer, whole, part in sides)
        return paragraphs(
            wrap(f"Receptive fields of {self.name}, from gradients on {format_count(self.photos, 'photo')}"),
            format_table(("layer", "theoretical", "effective", "of the area"), *rows),
            wrap(f"effective: the side in pixels of the central square that holds {MASS:.0%} of the gradient."),
        )


def effective_fields(
    model: Source | NetworkBase,
    photos: Picture | Iterable[Picture],
    layers: str | Iterable[str] = (),
    *,
    convention: str | None = None,
    device: str = "cpu",
    pixel_range: PixelRange | None = None,
    skip_unreadable: bool = False,
) -> EffectiveFields:
    """Measure each layer's field by the input gradient of the sum of its channels at a photo's centre.

    Each photo counts equally. By default `layers` are each block's last convolution. A network in train mode is
    refused. `device` is for a model that is given by its name or file. `skip_unreadable` lists bad photos in the
    result's `unreadable`, in place of raising `PictureError`.

    Photos are rescaled to a shorter side of 8/7 of the training size, or more where a field needs it to stay clear of
    the padding. A field may span up to MAX_FIELD pixels, and the network must take RGB or grey.
    """
    net = model if isinstance(model, NetworkBase) else load(model, convention=convention).to(find_device(device))
    if net.training:
        raise VGGError("the network is in train mode, where dropout and batch norm differ: call net.eval() first")
    if pixel_range is None and net.protocol:
        pixel_range = net.protocol.pixel_range
    architecture = net.architecture
    images.check_channels(architecture)
    names = [layers] if isinstance(layers, str) else list(layers) or _last_convs(architecture)
    if not names:
        raise VGGError(f"{architecture.name} has no convolution in its trunk: name a layer")
    theoretical = {name: _measurable_field(architecture, name) for name in names}
    for name in theoretical:
        check_square_kernels(architecture.up_to(name), "measuring an effective field")
    sides = {name: _crop_side(field, smallest_input(architecture.up_to(name))) for name, field in theoretical.items()}
    scale = max(usual_scale(architecture.size), *sides.values())

    sums = {name: np.zeros((field.size, field.size)) for name, field in theoretical.items()}
    count = 0
    example = None
    unreadable = []
    for photo in images.several(photos):
        try:
            pixels = images.centre_crop(np.asarray(images.read(photo, scale, pixel_range=pixel_range)), scale)
        except PictureError as error:
            if not skip_unreadable:
                raise
            unreadable.append((photo, str(error)))
            continue
        count += 1
        example = pixels if example is None else example
        for name, field in theoretical.items():
            magnitude = _gradient_magnitude(net, images.centre_crop(pixels, sides[name]), name, field)
            sums[name] += magnitude / (magnitude.sum() or 1)
    if example is None:
        cause = " ({}: {})".format(*unreadable[0]) if unreadable else ""
        raise VGGError(f"there is no photo to take gradients on{cause}")
    for name, total in sums.items():
        if not total.sum() > 0:
            raise VGGError(f"{name} has no gradient on these photos: its units are dead, or the weights are damaged")
    fields = tuple(EffectiveField(name, total / total.sum()) for name, total in sums.items())
    return EffectiveFields(architecture.name, fields, count, example, unreadable)


def _last_convs(architecture: Architecture) -> list[str]:
    convs = ([layer.name for layer in block if isinstance(layer, Conv)] for block in architecture.blocks)
    return [names[-1] for names in convs if names]


def _measurable_field(architecture: Architecture, name: str) -> ReceptiveField:
    """Return a layer's receptive field, or refuse one that is unbounded or too wide."""
    layers = architecture.up_to(name)
    if any(isinstance(layer, GlobalPool) for layer in layers):
        raise VGGError(f"{name} sees all of any image: name a layer before the global pool")
    field = receptive_field(layers)
    if field.size > MAX_FIELD:
        raise VGGError(f"{name} sees {field.size:,} pixels; at most {MAX_FIELD:,} can be measured")
    return field


def _crop_side(field: ReceptiveField, least: int) -> int:
    """Return the shortest side, from `least` on, of an input whose middle is the field of one of the layer's units."""
    side = field.size + 2 * (field.start % field.stride)
    while side < least:  # a reflection can need more than the window does
        side += 2 * field.stride
    return side


def _gradient_magnitude(net: NetworkBase, pixels: Pixels, name: str, field: ReceptiveField) -> NDArray[np.float64]:
    """Return the absolute gradient of a unit at the centre of (H, W, 3) pixels, summed over colours, on its field."""
    pixels = images.with_channels(pixels, net.architecture.in_channels)
    margin = (len(pixels) - field.size) // 2
    unit = (margin - field.start) // field.stride
    parameter = next(net.parameters(), torch.empty(0))
    with torch.inference_mode(False), torch.enable_grad():
        x = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255).to(parameter).requires_grad_()
        (grad,) = torch.autograd.grad(net.activations(x, [name])[name][0, :, unit, unit].sum(), x)
    return grad[0].abs().sum(0).cpu().double().numpy()[margin : margin + field.size, margin : margin + field.size]
