"""Writes docs/reference/api.md from the docstrings. Run `python docs/make_api.py` after changing a public one."""

import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import vggnet

PAGE = Path(__file__).parent / "reference" / "api.md"
INTRODUCTION = """\
# Python API

This page lists every public name in `vggnet`, and `help` gives each one's arguments, results and limits.

```python
import vggnet

help(vggnet.load)
```

<!-- Generated from the docstrings by docs/make_api.py. -->"""
TOPICS = {
    "Inference": "Classifier Prediction Locator Embedder embed Comparer evaluate",
    "Networks": "load create save export preprocess Network freeze Frozen accelerate fuse",
    "Training": "train train_svm start_from grow Backbone RegionHead",
    "Losses": "PerceptualLoss LPIPS DISTS",
    "Analysis and visualisation": "describe show stylize",
    "Errors": "VGGError PictureError",
}
SUBMODULES = {
    "images": "find read centre_crop configure_pillow",
    "analysis": "family small_filters",
    "plots": "architecture costs receptive_field effective_field boxes heat_maps differences save",
    "style": "StyleTransfer",
}
INTERNAL_METHODS = {"backend", "from_model", "indices", "moved", "score_each", "to_model"}


def page() -> str:
    """Return the page's text."""
    parts = [INTRODUCTION]
    for topic, names in TOPICS.items():
        described: set[object] = set()
        parts += [f"## {topic}", "\n".join(line for name in names.split() for line in _entry(name, described))]
    parts += ["## Submodules", "Import each by name, as in `from vggnet import plots`."]
    parts.append("\n".join(line for name, members in SUBMODULES.items() for line in _submodule(name, members.split())))
    return "\n\n".join(parts) + "\n"


def _entry(name: str, described: set[object]) -> Iterator[str]:
    """Yield a name's item and its methods'. A method that an earlier class shares is only named."""
    value = getattr(vggnet, name)
    yield _item(_summary(name, value))
    methods = _methods(value) if inspect.isclass(value) else {}
    for key, method in methods.items():
        if method not in described:
            yield _item(_summary(key, method), indent="  ")
    if shared := [f"`{key}`" for key, method in methods.items() if method in described]:
        yield _item(f"As above: {', '.join(shared)}.", indent="  ")
    described.update(methods.values())


def _submodule(name: str, members: list[str]) -> Iterator[str]:
    module = resolve_name(f"vggnet.{name}")
    yield _item(f"`{name}`: {_opening(module)}")
    for member in members:
        yield _item(_summary(member, getattr(module, member)), indent="  ")


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    """Return the documented methods that a class has from vggnet, in the order of the source."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("vggnet.")]
    members = {key: value for base in ours for key, value in vars(base).items() if key not in INTERNAL_METHODS}
    return {
        key: value
        for key, value in members.items()
        if inspect.isfunction(value) and value.__doc__ and (key == "__call__" or not key.startswith("_"))
    }


def _summary(name: str, value: Any) -> str:
    return f"`{name}{_signature(value)}`: {_opening(value)}"


def _signature(value: Any) -> str:
    """Return the parameters without their annotations. An exception has none."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return ""
    signature = inspect.signature(value, annotation_format=Format.STRING)
    parameters = [
        one.replace(annotation=one.empty, default=... if inspect.isfunction(one.default) else one.default)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...").replace("'", '"')


def _opening(value: object) -> str:
    """Return the first sentence of a docstring."""
    return re.split(r"(?<=\.)\s", " ".join(str(value.__doc__).split()))[0]


def _item(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 120, initial_indent=f"{indent}- ", subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
