"""`show`: six ways to look inside a network.

Each has a module with a function of its name, which takes a `Subject` and returns a `Shown`. `patches` is `units` for a
folder. Those that make an image minimise a loss in `vggnet.synthesis`, with the help of `priors`.
"""

import os
from collections.abc import Callable, Iterable
from importlib import import_module
from inspect import signature
from itertools import islice
from typing import Any

from vggnet.datasets.labels import Classes
from vggnet.errors import PictureError, VGGError, check_choice, check_whole
from vggnet.images import Picture, PixelRange, checked_range, is_single
from vggnet.images.protocols import MAX_SCALE
from vggnet.tasks.members import AnyModel, open_source
from vggnet.tasks.show.result import Shown
from vggnet.tasks.show.subject import Subject
from vggnet.utils.progress import Progress, no_progress
from vggnet.utils.threads import thread_count
from vggnet.weights.fusion import fused

__all__ = ["Shown", "show"]

VIEWS = "filters", "maps", "saliency", "units", "inversion", "dream"
MAX_CHANNELS = 1024
"""The most that one figure has room for."""
MAX_STEPS, MAX_SEED = 100_000, 2**63 - 1


def show(
    view: str,
    image: Picture | Iterable[Picture] | None = None,
    *,
    layer: str | Iterable[str] | None = None,
    channels: int | Iterable[int] | None = None,
    classes: Classes | None = None,
    method: str | Iterable[str] | None = None,
    scale: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    model: AnyModel = "vgg16",
    convention: str | None = None,
    pixel_range: PixelRange | None = None,
    device: str = "cpu",
    threads: int | None = None,
    progress: Progress = no_progress,
) -> Shown:
    """Visualise a network's filters, feature maps, saliency and more.

    It looks at one layer or several. The result has `arrays` and a `figure`, and can `save` either. The views are:

    - `filters`: the weights.
    - `maps`: what the image becomes.
    - `saliency`: the pixels on which a class or a channel depends, by each `method`.
    - `units`: the images that most excite `channels` or `classes`; given images or folders, the patches that do.
    - `inversion`: the image rebuilt from a layer's output.
    - `dream`: the image with what a layer sees in it amplified.

    `scale` is the image's shorter side. `steps` counts the optimiser's steps, or SmoothGrad's noisy copies.

    >>> show("maps", "examples/cat.jpg", layer="relu3_3")
    <Shown image: (224, 336, 3), relu3_3: (256, 56, 84)>
    """
    view = check_choice("view", view, VIEWS)
    name = "patches" if view == "units" and image is not None else view
    function: Callable[..., Shown] = getattr(import_module(f"{__name__}.{name}"), name)
    given: dict[str, Any] = {
        "image": image,
        "layer": _listed("layers", layer),
        "channels": _listed("channels", channels),
        "classes": _listed("classes", classes),
        "method": _listed("methods", method),
        "scale": scale,
        "steps": steps,
        "seed": seed,
    }
    options = {option: value for option, value in given.items() if value is not None}
    _check_options("units with images" if name == "patches" else view, function, options)
    if name != "patches" and not is_single(image):
        raise VGGError(f"{view} takes one image: call it for each")

    opened = fused(open_source(model, convention))
    for name in options.get("layer", ()):
        opened.architecture.index(name)
    if pixel_range is None and opened.protocol:
        pixel_range = opened.protocol.pixel_range
    pixel_range = None if pixel_range is None else checked_range(pixel_range)
    try:
        return function(Subject(opened, device, thread_count(threads), pixel_range, progress), **options)
    except PictureError as error:
        if isinstance(image, str | os.PathLike):
            raise type(error)(f"{os.fspath(image)}: {error}") from error
        raise


def _listed(what: str, values: Any) -> list[Any] | None:
    """Return one value or several as a list without repeats."""
    if values is None:
        return None
    if hasattr(values, "reshape"):  # as from an array's argmax or a tensor's topk
        values = values.reshape(-1).tolist()
    several = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    listed = list(islice(several, MAX_CHANNELS + 1))
    if not 0 < len(listed) <= MAX_CHANNELS:
        raise VGGError(f"give from 1 to {MAX_CHANNELS:,} {what}, or leave the option out")
    return [value for place, value in enumerate(listed) if value not in listed[:place]]


def _check_options(view: str, function: Callable[..., Shown], options: dict[str, Any]) -> None:
    """Refuse an option that the view would ignore, a missing image, or a number out of range."""
    parameters = signature(function).parameters
    if unused := options.keys() - parameters.keys():
        raise VGGError(f"{view} takes no {min(unused)}: leave that out")
    if "image" in parameters.keys() - options.keys():
        raise VGGError(f"{view} needs an image, as in: vgg show {view} photo.jpg --out {view}.png")
    for option, minimum, maximum in (("scale", 1, MAX_SCALE), ("steps", 1, MAX_STEPS), ("seed", 0, MAX_SEED)):
        if option in options:
            check_whole(option, options[option], minimum, maximum)
            options[option] = int(options[option])
