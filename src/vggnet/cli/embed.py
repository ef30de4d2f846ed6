"""`vgg embed`: a feature vector for each image."""

import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, failure_as_data, progress, report_unreadable, show
from vggnet.utils.text import printable


def embed(
    paths: options.Images,
    out: Annotated[
        Path,
        Option(
            metavar="FILE.npz", help="The output file, with the arrays paths and descriptors (one row for each image)."
        ),
    ],
    models: options.Models = None,
    convention: options.Convention = None,
    layer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The layer to read, such as pool5 or fc7.  [default: the output layer's input, usually relu7]",
        ),
    ] = None,
    pool: Annotated[
        str, Option(metavar="mean|max", help="How to pool the layer's feature map over its positions.")
    ] = "mean",
    protocol: Annotated[str, Option(metavar="NAME", help=options.PROTOCOL_HELP)] = "dense",
    scales: Annotated[
        str | None, Option(metavar="N,...", help="Resize the shorter side to each of these.  [default: usually 256]")
    ] = None,
    stack: Annotated[bool, Option("--stack", help="Concatenate the scales instead of averaging them.")] = False,
    mirror: Annotated[
        bool | None, Option(help="Average over horizontal flips too.  [default: on, except for center]")
    ] = None,
    pixel_range: options.PixelRange = None,
    normalise: Annotated[bool, Option(help="Scale each vector to unit length (L2 norm).")] = True,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Extract a feature vector (embedding) from each image.

    With --json it prints images, length and unreadable.
    """
    from vggnet.tasks.embed import Embedder

    check_output(out, overwrite, ".npz")
    files = options.find_images(paths)
    settings = options.inference_options(protocol, scales, mirror, threads, device, convention, pixel_range, precision)
    embedder = Embedder(models or "vgg16", layer=layer, pool=pool, stack=stack, normalise=normalise, **settings)
    embedding = embedder(files, skip_unreadable=True, progress=progress)
    report_unreadable(embedding.unreadable)
    count, length = embedding.descriptors.shape
    if count:
        embedding.save(out)
    if as_json:
        unreadable = [failure_as_data(path, cause) for path, cause in embedding.unreadable]
        show(json.dumps({"images": count, "length": length, "unreadable": unreadable}))
    elif count:
        show(f"{printable(out)}: {count:,} x {length:,} descriptors")
    if embedding.unreadable:
        raise Exit(1)
