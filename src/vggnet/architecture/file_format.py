"""Architecture files: `Architecture.to_data` as JSON, in which names and most numbers may be left out."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, Unpack

from vggnet.architecture.architecture import OPTIONAL_KEYS, Architecture, check_depth, cover_input
from vggnet.architecture.catalog import CHOICES, build, canonical_name
from vggnet.architecture.geometry import walk
from vggnet.architecture.layers import (
    KINDS,
    Conv,
    FullyConnected,
    GlobalPool,
    Layer,
    Pool,
    Shape,
    layer_name,
    require_whole,
)
from vggnet.architecture.variation import Variation, vary
from vggnet.errors import VGGError
from vggnet.utils.files import replacing

MAX_BYTES = 1_000_000


def resolve(source: str | os.PathLike[str] | Architecture, **variation: Unpack[Variation]) -> Architecture:
    """Return the architecture that a name or an architecture file stands for, changed by the options in `Variation`."""
    if isinstance(source, Architecture):
        return vary(source, **variation)
    if not isinstance(source, str | os.PathLike):
        raise VGGError(f"expected a name, an architecture file or an Architecture, not {type(source).__name__}")
    if isinstance(source, str) and canonical_name(source):
        return build(source, **variation)
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise VGGError(f"no architecture is named {str(source)!r}, and there is no such file: choose from {CHOICES}")
    return vary(read(path), **variation)


def write(architecture: Architecture, path: Path) -> None:
    """Write an architecture file, with one layer to a line for editing by hand."""
    data = architecture.to_data()
    layers = ",\n".join(f"    {json.dumps(layer)}" for layer in data.pop("layers"))
    top = "\n".join(f'  "{key}": {json.dumps(value)},' for key, value in data.items())
    with replacing(path) as draft:
        draft.write_text(f'{{\n{top}\n  "layers": [\n{layers}\n  ]\n}}\n', "utf-8")


def read(path: Path) -> Architecture:
    """Return the architecture in a file. Any mistake in it raises a VGGError that names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise VGGError(f"an architecture file is JSON of at most {MAX_BYTES:,} bytes")
        data = json.loads(content, object_pairs_hook=_unique_keys, parse_float=_parse_float)
        return _parse_architecture(data, path.stem)
    except OSError as error:
        raise VGGError(f"cannot read {path}: {error.strerror or error}") from error
    except VGGError as error:
        raise VGGError(f"{path}: {error}") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].strip().partition("\n")[0][:20]
        if not rest:
            raise VGGError(f"{path} is {'cut short: close its brackets' if error.doc.strip() else 'empty'}") from error
        raise VGGError(
            f"{path} is not JSON at line {error.lineno}, column {error.colno}, from {rest!r} on ({error.msg}): "
            "use straight double quotes, no comments and no comma before a closing bracket"
        ) from error
    except (ValueError, RecursionError, OverflowError) as error:
        raise VGGError(f"{path} is not an architecture file ({error}): save it as JSON in UTF-8") from error


def _parse_float(text: str) -> float:
    """Parse a JSON float, as an int if it is whole: programs often write 64 as 64.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict, and refuse a repeated key."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise VGGError(f"{key!r} is given {count} times within one pair of braces: keep one")
    return dict(pairs)


def _parse_architecture(data: Any, default_name: str) -> Architecture:
    """Return the architecture that a file's JSON describes."""
    if not (isinstance(data, dict) and isinstance(data.get("layers"), list)):
        raise VGGError('it needs a list of layers, as in {"layers": [{"kind": "conv", "channels": 64}]}')
    _check_keys("the file", data, ("name", "size", "image_width", "in_channels", "layers", "regression"))
    size = data.get("size", 224)
    entries = data["layers"]
    width: Any = data.get("image_width", size)
    require_whole("size", size)
    require_whole("image_width", width)
    check_depth(len(entries))
    for number, entry in enumerate(entries, 1):
        kind = entry.get("kind") if isinstance(entry, dict) else None
        if not (isinstance(kind, str) and kind in KINDS):
            raise VGGError(f'layer {number}, {json.dumps(entry)}, needs a "kind" from {", ".join(KINDS)}')
    layers: list[Layer] = []
    for entry, name in zip(entries, default_names(KINDS[entry["kind"]] for entry in entries), strict=True):
        layers.append(_parse_layer({"name": name} | entry, layers, Shape(1, size, width)))
    options = {key: data[key] for key in OPTIONAL_KEYS if key in data}
    return Architecture(data.get("name", default_name), tuple(layers), size, **options)


def _parse_layer(entry: dict[str, Any], before: list[Layer], image: Shape) -> Layer:
    """Return the layer that an entry describes, filling in the padding, stride or kernel that it leaves out."""
    kind = entry.pop("kind")
    keys = [field.name for field in fields(KINDS[kind])]
    _check_keys(entry["name"], entry, keys)
    if "channels" in keys and "channels" not in entry:
        raise VGGError(f'{entry["name"]} needs "channels", the number of its filters')
    if "kernel_width" in entry and "kernel" not in entry:
        raise VGGError(f'{entry["name"]} needs its rows as "kernel" beside "kernel_width", or neither to cover the map')
    if entry.get("padding") == "valid":
        entry["padding"] = 0
    if "padding" in keys and isinstance(entry.get("padding"), str):
        return _padded_to_same(kind, entry, before, image)
    kernel, dilation = entry.get("kernel", 3), entry.get("dilation", 1)
    if kind in ("conv", "branched_conv") and isinstance(kernel, int) and isinstance(dilation, int):
        entry.setdefault("padding", kernel // 2 * max(1, dilation))  # so that a bad dilation gets the blame
    if kind in ("max_pool", "average_pool"):
        entry.setdefault("stride", entry.get("kernel", 2))
    layer = KINDS[kind](**entry)
    if isinstance(layer, FullyConnected) and "kernel" not in entry:
        return cover_input(layer, before, image.height, image.width)
    return layer


def _padded_to_same(kind: str, entry: dict[str, Any], before: list[Layer], image: Shape) -> Conv:
    """Return the convolution whose padding is a word, which must be "same"."""
    name, word = entry["name"], entry["padding"]
    if word != "same":
        raise VGGError(f'{name}: padding must be a whole number, "same" or "valid", not {word!r}')
    if kind not in ("conv", "fc"):
        hint = ', and "round_up": true for a last window over the edge' if kind in ("max_pool", "average_pool") else ""
        raise VGGError(f'{name}: only conv and fc take the padding "same": give a number{hint}')
    if "extra_padding" in entry:
        raise VGGError(f'{name}: the padding "same" sets extra_padding itself: leave one of them out')
    if kind == "fc" and "kernel" not in entry:
        raise VGGError(f'{name} needs a "kernel" beside the padding "same", or it would cover the whole map')
    entry["padding"] = 0
    conv = Conv(**entry) if kind == "conv" else FullyConnected(**entry)
    *_, last = walk([*before, conv], image)
    padded = conv.padded_to_same(last.input.height)
    if padded != conv.padded_to_same(last.input.width):
        raise VGGError(f'{name}: with its stride, the padding "same" differs between the sides of its oblong input')
    return padded


def default_names(kinds: Iterable[type[Layer]]) -> Iterator[str]:
    """Yield the paper's names: conv2_1, relu2_1 and pool2 in the second block, and fc6 and relu6 after the fifth."""
    block, position = 1, 0
    place = [0]  # of the last convolution, pool or fc layer, which the layers after it share
    used: Counter[str] = Counter()
    for kind in kinds:
        if kind is FullyConnected and position > 0:  # no pool has closed the block
            block += 1
        if issubclass(kind, FullyConnected | Pool | GlobalPool):
            place = [block]
            block, position = block + 1, 0
        elif issubclass(kind, Conv):
            position += 1
            place = [block, position]
        name = layer_name(kind, *place)
        used[name] += 1
        yield name if used[name] == 1 else f"{name}_again{used[name] - 1}"


def _check_keys(owner: str, keys: Collection[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise VGGError(f"{owner} takes no {key!r}: choose from {', '.join(known)}")
