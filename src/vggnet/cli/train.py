"""`vgg train`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from vggnet.cli import evaluate, options
from vggnet.cli.output import check_output, complain, mention, progress, report_unreadable, show
from vggnet.errors import VGGError
from vggnet.text import printable


def train(
    folder: Annotated[Path, typer.Argument(help="Class folders, or a folder with those in train and val.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder that gets model.safetensors.")],
    recipe: Annotated[str, typer.Option(metavar="NAME", help="svm: a linear SVM on the model's descriptors.")] = "svm",
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME|FILE", help="The model to start from; vgg16.")
    ] = None,
    protocol: options.Protocol = "dense",
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Learn your own classes."""
    if recipe != "svm":
        raise VGGError(f"there is no recipe {recipe!r}: choose svm")
    if models and len(models) > 1:
        raise VGGError("a model file holds one network: train on each, then fuse them with several --model")
    from vggnet import evaluation, images, svm

    validates, model_file = _can_validate(folder), out / "model.safetensors"
    out.mkdir(parents=True, exist_ok=True)
    check_output(model_file, overwrite, ".safetensors")
    images.configure_pillow()
    viewing = options.viewing(protocol, scales, mirror, threads)
    fit = svm.train_svm(folder, model_file, models[0] if models else "vgg16", progress=progress, **viewing)
    mention("pictures left out for being in no class folder", fit.unlabelled)
    report_unreadable(fit.unreadable)
    if not as_json:
        show(f"{printable(model_file)}: {len(fit.labels)} classes, learnt from {fit.images:,} pictures")
        show(f"cross-validated accuracy {fit.held_out_accuracy:.1%}, with C = {fit.penalty:g}")

    result = evaluation.evaluate(folder, model_file, progress=progress, threads=threads) if validates else None
    if result:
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
    from vggnet.weights import Label

    splits = datasets.splits(folder)
    learnt = {example.label for example in datasets.from_folders(splits.get("train", folder)).examples}
    if "val" not in splits:
        return False
    if not images.find([splits["val"]]) or not (examples := datasets.from_folders(splits["val"]).examples):
        complain(f"{splits['val']} has no class folders with pictures, so it is not scored")
        return False
    try:
        datasets.match_labels((example.label for example in examples), list(map(Label, sorted(learnt))))
    except VGGError as error:
        raise VGGError(
            f"the class folders of {splits['val']} must be among those of {splits['train']}: {error}"
        ) from None
    return True
