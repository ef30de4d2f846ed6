"""`vgg train`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from vggnet.cli import evaluate, options
from vggnet.cli.output import check_output, complain, failure_as_data, mention, progress, report_unreadable, say, show
from vggnet.errors import VGGError
from vggnet.text import printable

if TYPE_CHECKING:
    from vggnet.ensemble import Viewing
    from vggnet.training import Result

COMMON = {"folder", "out", "recipe", "models", "overwrite", "as_json"}
FOR_SVM = {"protocol", "scales", "mirror", "threads", "device", "convention"}


def train(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="Class folders or annotated pictures, perhaps in train and val.")],
    out: Annotated[Path, Option(metavar="RUN", help="The folder that gets model.safetensors.")],
    recipe: Annotated[
        str,
        Option(
            metavar="NAME|FILE",
            help="finetune, modern (from scratch), paper, svm, localise, paper-localise, or a TOML file.",
        ),
    ] = "finetune",
    models: Annotated[
        list[str] | None, Option("--model", metavar="NAME|FILE", help="A name, a model or an architecture; vgg16.")
    ] = None,
    convention: options.Convention = None,
    labels: options.Labels = None,
    pretrained: Annotated[bool | None, Option(help="Whether a name stands for its published weights.")] = None,
    width: Annotated[float | None, Option(metavar="FACTOR", help="A factor on a new network's channels.")] = None,
    blocks: Annotated[str | None, Option(metavar="N,N,...", help="Its convolutions in each block.")] = None,
    batch_norm: Annotated[bool | None, Option(help="Batch norm after each of them.")] = None,
    head: Annotated[str | None, Option(metavar="KIND", help="pooled, local, or the model's own.")] = None,
    regression: Annotated[str | None, Option(metavar="KIND", help="Boxes: per-class, single-class or none.")] = None,
    hidden: Annotated[int | None, Option(metavar="N", help="The channels of fc6 and fc7.")] = None,
    dropout: Annotated[float | None, Option(metavar="RATE", help="In the head.")] = None,
    size: Annotated[int | None, Option(metavar="N", help="The side of a training crop.")] = None,
    init: Annotated[str | None, Option(metavar="NAME", help="he, glorot, paper or identity.")] = None,
    init_from: Annotated[str | None, Option(metavar="MODEL", help="Copy its first four convolutions and head.")] = None,
    grow: Annotated[str | None, Option(metavar="NAME", help="First deepen the trained model to this.")] = None,
    tune: Annotated[
        str | None, Option(metavar="PART", help="all, last-block, head, output, or the first layer to learn.")
    ] = None,
    probe: Annotated[bool | None, Option(help="First fit a new output layer to the features.")] = None,
    freeze_statistics: Annotated[bool | None, Option(help="Keep batch norm's means and variances.")] = None,
    optimiser: Annotated[str | None, Option(metavar="NAME", help="sgd, adamw or muon.")] = None,
    lr: Annotated[float | None, Option(metavar="RATE", help="The highest learning rate.")] = None,
    trunk_lr_factor: Annotated[float | None, Option(metavar="X", help="The trunk's share of that rate.")] = None,
    momentum: Annotated[float | None, Option(metavar="X", help="The optimiser's.")] = None,
    weight_decay: Annotated[float | None, Option(metavar="X", help="The optimiser's.")] = None,
    channel_dropout: Annotated[float | None, Option(metavar="RATE", help="Of the frozen layers' output.")] = None,
    label_smoothing: Annotated[float | None, Option(metavar="X", help="The share spread over all classes.")] = None,
    box_weight: Annotated[float | None, Option(metavar="X", help="The factor on the boxes' Euclidean loss.")] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Pictures a step, over all processes.")] = None,
    micro_batch: Annotated[int | None, Option(metavar="N", help="The most that a process runs at once.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="In each stage.")] = None,
    schedule: Annotated[str | None, Option(metavar="NAME", help="plateau, linear, cosine or constant.")] = None,
    warmup: Annotated[float | None, Option(metavar="SHARE", help="Of the steps, in which the rate rises.")] = None,
    patience: Annotated[int | None, Option(metavar="N", help="Epochs without gain that make a plateau.")] = None,
    drops: Annotated[int | None, Option(metavar="N", help="Plateaus at which the rate is divided by ten.")] = None,
    scales: Annotated[
        str | None, Option(metavar="S[,S]", help="One stage at this shorter side, or range. For svm, as for embed.")
    ] = None,
    padding: Annotated[int | None, Option(metavar="N", help="Pixels that a crop may reach past the edge.")] = None,
    flip: Annotated[bool | None, Option(help="Also learn from mirror images.")] = None,
    colour_shift: Annotated[float | None, Option(metavar="X", help="The deviation of AlexNet's colour shift.")] = None,
    cutmix: Annotated[bool | None, Option(help="Have pairs of crops trade a strip, and share their classes.")] = None,
    holdout: Annotated[float | None, Option(metavar="SHARE", help="What validates if there is no val.")] = None,
    keep: Annotated[str | None, Option(metavar="EPOCH", help="best in validation, or last.")] = None,
    protocol: options.Protocol = None,
    mirror: Annotated[bool | None, Option(help="For svm: also show each view's mirror image.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For the weights, the split and the views.")] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N; any GPU, but cpu for svm.")] = None,
    accelerate: Annotated[bool | None, Option(help="On a CPU, use the engine, as by default.")] = None,
    checkpoint_seconds: Annotated[float | None, Option(min=0, metavar="N", help="Between checkpoints; 60.")] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Learn your own classes. Options change the recipe. After an interruption, the same command goes on."""
    from vggnet import images

    if models and len(models) > 1:
        raise VGGError("a model file holds one network: train on each, then fuse them with several --model")
    model = models[0] if models else None
    given = {name: value for name, value in context.params.items() if value is not None and name not in COMMON}
    if unused := given.keys() - FOR_SVM if recipe == "svm" else given.keys() & {"mirror"}:
        raise VGGError(f"--{min(unused).replace('_', '-')} does not go with the recipe {recipe}")
    images.configure_pillow()
    if recipe == "svm":
        viewing = options.viewing(protocol or "dense", scales, mirror, threads, device, convention)
        return _train_svm(folder, out, model or "vgg16", viewing, overwrite, as_json)

    given |= {name: options.numbers(name, given[name], int) for name in given.keys() & {"blocks", "scales"}}
    from vggnet import training
    from vggnet.training.allocator import keep_freed_memory

    keep_freed_memory()
    result = training.train(folder, out, recipe, model=model, overwrite=overwrite, progress=progress, say=say, **given)
    if result.leads:
        show(json.dumps(_as_data(result)) if as_json else _as_text(result))
        if result.unreadable:
            raise typer.Exit(1)


def _as_text(result: "Result") -> str:
    best, last = result.best, result.epochs[-1]
    classes = f"{len(result.labels):,} class{'es' * (len(result.labels) > 1)}{' with boxes' * result.recipe.localises}"
    lines = [f"{printable(result.model)}: {classes}, learnt from {result.images:,} pictures"]
    pictures = f"{result.val_images:,} {'held-out' if result.held_out else 'validation'} pictures"
    if result.accuracy is not None:
        measure = "localisation accuracy" if result.recipe.localises else "accuracy"
        lines.append(f"{measure} {result.accuracy:.1%} on {pictures} ({result.protocol})")
    if best.val_accuracy is None:
        lines.append(f"training accuracy {last.accuracy:.1%} in the last epoch; nothing was held out")
    elif result.recipe.keep == "best":
        lines.append(
            f"centre crops of the {pictures} chose epoch {best.epoch} of {last.epoch}, with {best.val_accuracy:.1%}"
            + f"; the last had {last.val_accuracy:.1%}" * (best != last)
        )
    return "\n".join(lines)


def _as_data(result: "Result") -> dict[str, Any]:
    return {
        "model": str(result.model),
        "labels": result.labels,
        "images": result.images,
        "val_images": result.val_images,
        "held_out": result.held_out,
        "accuracy": result.accuracy,
        "best": result.best._asdict(),
        "epochs": [epoch._asdict() for epoch in result.epochs],
        "recipe": asdict(result.recipe),
        "unreadable": [failure_as_data(path, cause) for path, cause in result.unreadable],
    }


def _train_svm(folder: Path, out: Path, model: str, viewing: "Viewing", overwrite: bool, as_json: bool) -> None:
    from vggnet import evaluation, svm

    validates, model_file = _can_validate(folder), out / "model.safetensors"
    out.mkdir(parents=True, exist_ok=True)
    check_output(model_file, overwrite, ".safetensors")
    fit = svm.train_svm(folder, model_file, model, progress=progress, **viewing)
    mention("pictures left out for being in no class folder", fit.unlabelled)
    report_unreadable(fit.unreadable)
    if not as_json:
        show(f"{printable(model_file)}: {len(fit.labels)} classes, learnt from {fit.images:,} pictures")
        show(f"cross-validated accuracy {fit.held_out_accuracy:.1%}, with C = {fit.penalty:g}")

    threads, device = viewing.get("threads"), viewing.get("device")
    result = None
    if validates:
        result = evaluation.evaluate(folder, model_file, progress=progress, threads=threads, device=device)
        evaluate.report_left_out(result)
    if as_json:
        summary = {"model": str(model_file), "labels": fit.labels, "images": fit.images, "C": fit.penalty}
        scores = {"held_out_accuracy": fit.held_out_accuracy, "val": result and evaluate.as_data(result)}
        show(json.dumps(summary | scores))
    elif result:
        show("\n" + evaluate.as_text(result))
    if fit.unreadable or (result and result.unreadable):
        raise typer.Exit(1)


def _can_validate(folder: Path) -> bool:
    """Found out first, so that the training is not followed by a refusal."""
    from vggnet import datasets, images

    splits = datasets.splits(folder)
    learnt = {example.label for example in datasets.from_folders(splits.get("train", folder)).examples}
    if "val" not in splits:
        return False
    if not images.find([splits["val"]]) or not (examples := datasets.from_folders(splits["val"]).examples):
        complain(f"{splits['val']} has no class folders with pictures, so it is not scored")
        return False
    datasets.match_val(splits, (example.label for example in examples), sorted(learnt))
    return True
