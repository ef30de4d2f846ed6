"""`vgg train`. Most of its options are made from the fields of `Recipe`."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from vggnet.cli import evaluate, options
from vggnet.cli.output import check_output, failure_as_data, progress, report_unreadable, say, show
from vggnet.errors import VGGError
from vggnet.training.recipes import RECIPES
from vggnet.training.settings import Recipe
from vggnet.utils.text import printable

if TYPE_CHECKING:
    from vggnet.datasets.parts import Parts
    from vggnet.tasks.members import InferenceOptions

COMMON_OPTIONS = {"folder", "out", "recipe", "models", "overwrite", "as_json"}
SVM_OPTIONS = {"protocol", "scales", "mirror", "threads", "device", "convention", "pixel_range", "task"}
RECIPE_HELP = (
    "The set of defaults: finetune (a pretrained network), modern (from scratch), paper (from scratch, "
    "as published), svm (on frozen features), localise or paper-localise (with boxes), or a TOML file."
)
HELP_TOPICS = {
    "Options": "out recipe model overwrite json help",
    "Labels and images": "labels task label-column balance pixel-range",
    "Validation": "holdout folds group-column keep calibrate threshold",
    "Augmentation": "flip vertical-flip rotation contrast cutmix size scales padding",
    "Fine-tuning": "tune head freeze-hidden freeze-statistics probe refit pretrained convention",
    "Optimisation": "epochs batch lr trunk-lr-factor optimiser schedule warmup momentum weight-decay dropout "
    "channel-dropout label-smoothing seed",
    "Hardware": "device threads micro-batch accelerate checkpoint-seconds",
    "Training from scratch": "width blocks batch-norm hidden init",
    "The paper's methods": "protocol mirror colour-shift patience drops init-from grow regression box-weight",
}
"""The sections of --help, with their options in order."""


def _with_setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**settings`, in the signature that Typer reads, by an option for each setting that has a help text."""
    *parameters, _ = signature(command).parameters.values()
    for setting in fields(Recipe):
        if help_text := setting.metadata.get("help"):
            kind = next((kind for kind in (bool, int, float) if setting.type in (kind, kind | None)), str)
            help_text += _default_note(getattr(RECIPES["finetune"], setting.name))
            option = Annotated[kind | None, Option(metavar=setting.metadata["metavar"], help=help_text)]  # type: ignore[valid-type]
            parameters.append(Parameter(setting.name, Parameter.KEYWORD_ONLY, default=None, annotation=option))
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.help_topics = HELP_TOPICS  # type: ignore[attr-defined]
    return command


def _default_note(value: object) -> str:
    return "" if value is None else f"  [default: {('off', 'on')[value] if isinstance(value, bool) else value}]"


@_with_setting_options
def train(
    context: typer.Context,
    folder: Annotated[
        Path,
        typer.Argument(
            help="A folder with one subfolder per class, or the images for --labels. It may be split into train, val "
            "and test."
        ),
    ],
    out: Annotated[
        Path, Option(metavar="RUN", help="The output folder, for model.safetensors, the report and the checkpoint.")
    ],
    recipe: Annotated[str, Option(metavar="NAME|FILE", help=RECIPE_HELP)] = "finetune",
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME|FILE",
            help="The network to start from: a name, a weights file or an architecture file (.json).  [default: vgg16]",
        ),
    ] = None,
    convention: options.Convention = None,
    labels: options.Labels = None,
    thresholds: options.StoredThresholds = None,
    pixel_range: options.PixelRange = None,
    scales: Annotated[
        str | None,
        Option(
            metavar="N[,N]",
            help="Before cropping, resize the shorter side to this length, or to a random one in this range. It "
            "replaces a recipe's stages by one.  [default: 224,320]",
        ),
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="NAME", help=f"{options.PROTOCOL_HELP} The model file records it.  [default: dense]")
    ] = None,
    mirror: Annotated[
        bool | None, Option(help="For svm only: average over horizontal flips too.  [default: on, except for center]")
    ] = None,
    device: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="cpu; a GPU, as cuda, cuda:N, mps or xpu; or auto, for a GPU if there is one.  [default: auto; cpu "
            "for svm]",
        ),
    ] = None,
    accelerate: Annotated[
        bool | None, Option(help="On a CPU, use vggnet's faster kernels instead of PyTorch's.  [default: on]")
    ] = None,
    checkpoint_seconds: Annotated[
        float | None, Option(min=0, metavar="N", help="The seconds between checkpoints.  [default: 60]")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a finished run, or an unfinished one with other settings.")
    ] = False,
    threads: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Each process's CPU threads, for computing and for decoding images.  [default: PyTorch's number, "
            "within OMP_NUM_THREADS and a container's quota]",
        ),
    ] = None,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Train on your own images, and report how good the model is. After an interruption, the same command resumes.

    The defaults shown are those of the recipe finetune, for one class per image. Each run writes all its settings to
    recipe.toml in its output folder.

    Beside the metrics, --json has model, labels, images, val_images, held_out, accuracy_interval, best, epochs, recipe,
    unreadable and copies. For svm it has model, labels, images, C, accuracy, accuracy_interval, held_out_accuracy and
    val.
    """
    from vggnet import datasets, images

    if models and len(models) > 1:
        raise VGGError("a model file holds one network: train on each, then fuse them with several --model")
    model = models[0] if models else None
    given = {key: value for key, value in context.params.items() if value not in (None, (), [])}
    keywords = {key: value for key, value in given.items() if key not in COMMON_OPTIONS}
    if unused := keywords.keys() - SVM_OPTIONS if recipe == "svm" else keywords.keys() & {"mirror"}:
        raise VGGError(f"--{min(unused).replace('_', '-')} does not go with the recipe {recipe}")
    images.configure_pillow()
    if recipe == "svm":
        if not Recipe(task=settings["task"]).predicts_classes:
            raise VGGError(f"--task {settings['task']} does not go with the recipe svm")
        inference_options = options.inference_options(
            protocol or "dense", scales, mirror, threads, device, convention, pixel_range
        )
        data = datasets.training_parts(folder, as_classes=Recipe(task=settings["task"]).labels_are_classes)
        return _train_svm(folder, data, out, model or "vgg16", inference_options, overwrite=overwrite, as_json=as_json)

    keywords |= {key: options.numbers(key, keywords[key], int) for key in keywords.keys() & {"blocks", "scales"}}
    keywords |= {"model": model, "pixel_range": options.parse_pixel_range(pixel_range), "overwrite": overwrite}
    from vggnet.training.allocator import keep_freed_memory
    from vggnet.training.train import train as train_model

    keep_freed_memory()
    result = train_model(folder, out, recipe, progress=progress, say=say, **keywords)
    if result.leads:
        unreadable = [failure_as_data(path, cause) for path, cause in result.unreadable]
        show(json.dumps(result.as_data() | {"unreadable": unreadable}) if as_json else str(result))
        if result.unreadable:
            raise typer.Exit(1)


def _train_svm(
    folder: Path, data: Parts, out: Path, model: str, inference: InferenceOptions, *, overwrite: bool, as_json: bool
) -> None:
    """Fit the SVM, and print its accuracy: on the validation images if there are any, or else cross-validated."""
    from vggnet import datasets
    from vggnet.tasks.evaluate import evaluator
    from vggnet.tasks.evaluate.metrics import wilson
    from vggnet.tasks.evaluate.report import format_share
    from vggnet.training import svm
    from vggnet.training.run_folder import RunFolder

    with closing(RunFolder(out)) as run:
        run.lock()
        if overwrite:
            run.check_not_cleared([model])
        else:
            run.check_not_unfinished()
        check_output(run.model, overwrite, ".safetensors")
        for note in data.notes:
            say(note)
        counts = datasets.class_counts(example.label for example in data.train)
        say(f"{len(data.train):,} images to train on; by class, {counts}")
        fit = svm.fit_and_save(data, run.model, model, progress, inference)
        if overwrite:
            run.clear()  # only now, so that a failure costs the earlier run nothing
        report_unreadable(fit.unreadable)
        if not as_json:
            trained = f"trained on {fit.images:,} images with C = {fit.penalty:g}"
            show(f"{printable(run.model)}: {len(fit.labels)} classes, {trained}")
        threads, device = inference.get("threads"), inference.get("device")
        result = None
        if data.val:
            result = evaluator.evaluate(
                folder, run.model, report=out, progress=progress, threads=threads, device=device
            )
            evaluate.report_left_out(result)

    if result:
        right, count = result.images - result.mistakes(1), result.images
        text = result.report.text([("scored on", f"{count:,} validation images"), *result.report.summary()])
    else:
        right, count = round(fit.held_out_accuracy * fit.held_out_images), fit.held_out_images
        text = f"accuracy {format_share(right, count, f'{count:,} training images, by nested cross-validation')}"
    summary = {
        "model": str(run.model),
        "labels": fit.labels,
        "images": fit.images,
        "C": fit.penalty,
        "accuracy": right / count,
        "accuracy_interval": wilson(right, count),
        "held_out_accuracy": fit.held_out_accuracy,
        "val": result and result.as_data(),
    }
    show(json.dumps(summary) if as_json else text)
    if fit.unreadable or (result and result.unreadable):
        raise typer.Exit(1)
