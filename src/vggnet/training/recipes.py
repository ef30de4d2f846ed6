"""The built-in recipes, and how a TOML file, keywords and the data change one.

A recipe file has the name of its `base` recipe, and the settings that differ from it. The command's help reads the
defaults here, so this module imports neither NumPy nor PyTorch.

`finetune` freezes fc6 and fc7 because they hold much of what a pretrained network knows about objects.
"""

import codecs
import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from vggnet.architecture import canonical_name
from vggnet.errors import VGGError, check_options
from vggnet.training.settings import Recipe, TrainingStage
from vggnet.utils.files import replacing

PAPER_SIZE = 224
"""The side of a crop for which the built-in recipes' scales are meant."""
MIN_STEPS_PER_EPOCH = 16
MIN_BATCH_SIZE = 16
MAX_FILE_BYTES = 100_000
PATH_SETTINGS = "model", "init_from", "grow"
NOT_WITH_BOXES = "cutmix", "probe", "balance", "calibrate", "rotation", "vertical_flip", "folds"

FORMAT = 2
"""The version of recipe files and checkpoints. A run that began in format 1 goes on, or repeats, with its defaults."""
ADDED_IN_FORMAT_2: dict[str, Any] = {
    name: getattr(Recipe(), name)
    for name in ("freeze_hidden", "refit", "balance", "calibrate", "vertical_flip", "rotation", "contrast")
}
"""Each is off in format 1."""

_JITTERED = (TrainingStage((224, 320)),)
FINETUNE_IN_FORMAT_1: dict[str, Any] = {"head": "pooled", "epochs": 15, "keep": "best"}
_TRANSFER = Recipe(pretrained=True, freeze_statistics=True, batch=16, epochs=15, schedule="linear", stages=_JITTERED)
"""What `finetune` and `localise` share."""

RECIPES = {
    "finetune": replace(
        _TRANSFER,
        dropout=0.3,
        tune="last-block",
        freeze_hidden=True,
        probe=True,
        refit=True,
        lr=3e-3,
        channel_dropout=0.2,
        cutmix=True,
        epochs=8,
        warmup=0.15,
        balance=True,
        calibrate=True,
        keep="last",
    ),
    "paper": Recipe(
        dropout=0.5,
        stages=(TrainingStage((256,)), TrainingStage((384,), lr_factor=0.1), TrainingStage((256, 512), lr_factor=0.1)),
    ),
    "modern": Recipe(
        batch_norm=True,
        head="pooled",
        init="identity",
        optimiser="muon",
        lr=0.04,
        weight_decay=0.05,
        label_smoothing=0.1,
        epochs=30,
        schedule="linear",
        warmup=0.05,
        colour_shift=0.0,
        balance=True,
        calibrate=True,
        stages=_JITTERED,
    ),
    "localise": replace(
        _TRANSFER,
        head="local",
        regression="per-class",
        tune="head",
        optimiser="adamw",
        lr=1e-3,
        trunk_lr_factor=0.02,
        weight_decay=0.05,
        channel_dropout=0.1,
        warmup=0.05,
        keep="last",
    ),
    "paper-localise": Recipe(pretrained=True, regression="per-class", lr=1e-3, box_weight=2.0),
}

_WHOLE_IMAGE: dict[str, Any] = {"cutmix": False, "balance": False, "stages": (TrainingStage((PAPER_SIZE,)),)}
"""For several labels and for numbers, which a small crop or a mixed image would make wrong."""
_FINE_DETAIL: dict[str, Any] = {
    "head": "pooled",
    "tune": "last-two-blocks",
    "optimiser": "adamw",
    "lr": 1e-4,
    "dropout": 0.0,
    "channel_dropout": 0.1,
}
"""How `finetune` changes for those tasks. Counts and small parts are in earlier layers than the kind of object is."""


@dataclass(frozen=True)
class RecipeOverrides:
    """What the user asked for: a built-in recipe's name, and the settings that a file or keywords change in it."""

    base: str
    settings: Mapping[str, Any]
    format: int = FORMAT

    @classmethod
    def parse(cls, recipe: str | os.PathLike[str], keywords: Mapping[str, Any]) -> Self:
        """Check and combine `recipe`, which is a name or a TOML file, and the keywords that override it."""
        if isinstance(recipe, str) and (name := recipe.replace("localize", "localise")) in RECIPES:
            return cls(name, _parse_settings(keywords, Path()))
        path = Path(recipe).expanduser()
        if not path.is_file():
            raise VGGError(f"{recipe} is neither a TOML file nor a recipe: choose from {', '.join(RECIPES)}")
        table = _read_toml(path)
        try:
            base = table.pop("base", "finetune")
            if base not in list(RECIPES):  # a list, since the value may not be hashable
                raise VGGError(f"base must be one of {', '.join(RECIPES)}, not {base!r}")
            settings = _parse_settings(table, path.parent)
        except VGGError as error:
            raise VGGError(f"{path}: {error}") from None
        return cls(base, settings | _parse_settings(keywords, Path()), 1 if _is_format_1_record(settings) else FORMAT)

    def draft(self) -> Recipe:
        """Return the recipe as far as it is known without the images."""
        recipe = replace(self._defaults(), **self.settings)
        if recipe.localises:
            if used := [name for name in NOT_WITH_BOXES if getattr(recipe, name)]:
                raise VGGError(f"{used[0]} does not go with boxes: leave it out, and choose the recipe localise")
            if not recipe.predicts_classes:
                raise VGGError(f"the task {recipe.task} does not go with boxes: choose the recipe finetune")
        return recipe

    def resolve(self, model_size: int, median_side: int, image_count: int) -> Recipe:
        """Return the final recipe, with the defaults that depend on the model's input size and on the images.

        >>> recipe = RecipeOverrides.parse("modern", {}).resolve(model_size=224, median_side=32, image_count=1024)
        >>> recipe.size, recipe.padding, recipe.batch, recipe.lr
        (32, 2, 64, 0.02)
        """
        draft = self.draft()
        if self.base == "modern" and canonical_name(draft.model) and not draft.pretrained:
            model_size = min(model_size, max(32, median_side // 32 * 32))
        size = draft.size or model_size
        recipe = _with_crop_size(self._defaults(), size)
        if self.base == "modern":
            default_batch = max(MIN_BATCH_SIZE, min(recipe.batch, image_count // MIN_STEPS_PER_EPOCH))
            batch = self.settings.get("batch", default_batch)
            recipe = replace(recipe, batch=batch, lr=round(recipe.lr * min(1, batch / recipe.batch) ** 0.5, 4))
            if size < PAPER_SIZE:  # a small image has no pixels to spare, so it is shifted whole
                recipe = replace(recipe, padding=size // 16, stages=(TrainingStage((size,)),))
        if self.base == "finetune" and self.format > 1 and 2 * median_side <= size:  # enlarging it more would blur it
            recipe = replace(recipe, padding=size // 16, stages=(TrainingStage((size,)),))
        recipe = replace(recipe, **self.settings)
        if (min_scale := min(stage.scales[0] for stage in recipe.stages)) < size:
            raise VGGError(f"a scale of {min_scale} is too small for crops of {size}: raise scales, or lower size")
        if recipe.padding >= size:
            raise VGGError(f"padding must be less than the crops' side of {size}, not {recipe.padding}")
        return replace(recipe, batch=min(recipe.batch, image_count))

    def _defaults(self) -> Recipe:
        """Return the base recipe, less what would contradict the chosen task and model."""
        recipe = RECIPES[self.base]
        if self.format == 1:
            recipe = replace(recipe, **ADDED_IN_FORMAT_2 | (FINETUNE_IN_FORMAT_1 if self.base == "finetune" else {}))
        if self.settings.get("task") in ("multi-label", "regress") and not recipe.localises:
            recipe = replace(recipe, **_WHOLE_IMAGE | (_FINE_DETAIL if self.base == "finetune" else {}))
        if self.settings.get("task") == "regress":  # the tuned features have learnt the noise in the numbers
            recipe = replace(recipe, refit=False)
        if not canonical_name(self.settings.get("model", recipe.model)):  # a file is taken as it is
            return replace(recipe, head="local" if recipe.head == "local" else "own", batch_norm=None, dropout=None)
        if self.base == "finetune" and self.settings.get("size", PAPER_SIZE) != PAPER_SIZE:
            recipe = replace(recipe, head="pooled")  # the published fc6 fits only its own size
        if self.settings.get("pretrained"):
            recipe = replace(recipe, batch_norm=None)
        return replace(recipe, head="own") if "hidden" in self.settings else recipe


def write_recipe(base: str, recipe: Recipe, path: Path) -> None:
    """Write every setting to a TOML file that repeats the run."""
    settings = asdict(recipe)
    stages = settings.pop("stages")
    lines = list(_toml_lines({"base": base} | settings))
    for stage in stages:
        lines += ["", "[[stages]]", *_toml_lines(stage)]
    with replacing(path) as draft:
        draft.write_text("\n".join(lines) + "\n", "utf-8", "replace")


def _is_format_1_record(settings: Mapping[str, Any]) -> bool:
    """Return whether a run wrote this file in format 1: it states every setting that there was, and none since."""
    always_stated = {setting.name for setting in fields(Recipe) if setting.default is not None}
    return always_stated - settings.keys() == ADDED_IN_FORMAT_2.keys()


def _toml_lines(table: Mapping[str, object]) -> Iterator[str]:
    """Yield a line for each value but None. JSON's strings, numbers and lists are TOML's too."""
    return (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items() if value is not None)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise VGGError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise VGGError(f"{path} is not a recipe, which is TOML of at most {MAX_FILE_BYTES:,} bytes")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as from PowerShell's >
    try:
        return tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise VGGError(f"{path} is not in UTF-8: save it in that encoding") from error
    except (ValueError, RecursionError) as error:
        raise VGGError(f'{path} is not TOML ({error}): write lines such as lr = 0.01 and model = "vgg19"') from error


def _with_crop_size(recipe: Recipe, size: int) -> Recipe:
    """Return the recipe for crops of this side, with its scales changed in proportion."""
    stages = (replace(stage, scales=tuple(s * size // PAPER_SIZE for s in stage.scales)) for stage in recipe.stages)
    return replace(recipe, size=size, stages=tuple(stages))


def _parse_settings(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return checked keywords for `Recipe`. `scales` stands for one stage, and relative paths start from `folder`."""
    settings = _parse_table(values, Recipe, "scales")
    if "scales" in settings:
        if "stages" in settings:
            raise VGGError("scales stands for a single stage: with stages, give each its own")
        settings["stages"] = ({"scales": settings.pop("scales")},)
    if isinstance(stages := settings.get("stages"), tuple):
        settings["stages"] = tuple(map(_parse_stage, stages))
    for key in PATH_SETTINGS:
        source = settings.get(key)
        if isinstance(source, os.PathLike) or (isinstance(source, str) and source and not canonical_name(source)):
            settings[key] = str((folder / Path(source).expanduser()).absolute())
    Recipe(**settings)  # which checks each value
    return settings


def _parse_stage(stage: object) -> object:
    return TrainingStage(**_parse_table(stage, TrainingStage)) if isinstance(stage, Mapping) else stage


def _parse_table(values: Mapping[str, Any], schema: type[Recipe | TrainingStage], *extra_keys: str) -> dict[str, Any]:
    """Return the values that are set, under their fields' names. Refuse a key that `schema` lacks."""
    table = {key.replace("-", "_"): _to_builtin(value) for key, value in values.items() if value is not None}
    check_options(table, [*(setting.name for setting in fields(schema)), *extra_keys])
    if isinstance(table.get("scales"), int):
        table["scales"] = (table["scales"],)
    return table


def _to_builtin(value: Any) -> Any:
    """Turn lists into tuples, and NumPy's numbers, which a sweep over settings often gives, into Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_to_builtin, value)) if isinstance(value, list | tuple) else value
