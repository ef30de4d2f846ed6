"""The options that several commands share, and their parsing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vggnet.errors import VGGError
from vggnet.utils.threads import thread_count

if TYPE_CHECKING:
    from vggnet.tasks.members import InferenceOptions

EXAMPLES = {"scales": "256,384", "blocks": "3,3,4,3,3", "blend": "3,1", "pixel-range": "0,4095"}
PROTOCOL_HELP = (
    "Test-time augmentation: center (one crop), ten-crop, dense (the whole image), multi-crop (50 crops) or "
    "dense+multi-crop."
)

Images = Annotated[list[Path], Argument(help="Image files, or folders to search recursively.", readable=False)]
Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="NAME|FILE",
        help="A pretrained model or a weights file. Repeat it for an ensemble. vgg16@256,384 gives one model its "
        "own scales.  [default: vgg16]",
    ),
]
Model = Annotated[str, Option(metavar="NAME|FILE", help="Pretrained model or weights file to take features from.")]
Convention = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Input preprocessing for another library's weights: x/255, x/127.5-1, 0-255, torchvision, keras, caffe or "
        "MEAN/STD. Put bgr: in front for BGR, and @SIZE after it for the training size.",
    ),
]
Top = Annotated[int, Option(min=1, metavar="K", help="The number of classes to list for each image.")]
Labels = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="A CSV table of labels, or box annotations (a file or a folder) from Pascal VOC, COCO, YOLO, CVAT, "
        "LabelMe or VIA. It replaces class folders.",
    ),
]
Protocol = Annotated[
    str | None, Option(metavar="NAME", help=f"{PROTOCOL_HELP}  [default: the model's own, or else center]")
]
Scales = Annotated[
    str | None,
    Option(
        metavar="N,...",
        help="Resize the image's shorter side to each of these lengths, of up to 2048 pixels.  [default: the "
        "model's own, usually 256]",
    ),
]
Mirror = Annotated[
    bool | None,
    Option(
        help="Average over horizontal flips too.  [default: on if --protocol is not center; without --protocol, "
        "the model's own, or else off]"
    ),
]
PixelRange = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="The values of black and white in 16-bit or float images, as in 0,4095."),
]
Threads = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The number of CPU threads.  [default: OMP_NUM_THREADS, or all available cores]"),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="cpu; a GPU, as cuda, cuda:N, mps or xpu; or auto, for a GPU if there is one.  [default: cpu]",
    ),
]
Precision = Annotated[
    str,
    Option(
        metavar="float32|fast",
        help="Arithmetic on a CPU: fast multiplies in 16 bits, and is about as accurate as bfloat16.",
    ),
]
Thresholds = Annotated[
    list[str] | None,
    Option(
        "--threshold",
        metavar="LABEL=P",
        help="A decision threshold: predict LABEL if its probability is at least P. Repeat it for other labels. "
        "LABEL=none removes the model's own.",
    ),
]
StoredThresholds = Annotated[
    list[str] | None,
    Option(
        "--threshold",
        metavar="LABEL=P",
        help="Store a decision threshold in the model, which then predicts LABEL if its probability is at least "
        "P. Repeat it for other labels.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]


def numbers[Number: (int, float)](option: str, text: str, kind: type[Number]) -> list[Number]:
    """Parse an option's comma-separated numbers.

    >>> numbers("scales", "256,384", int)
    [256, 384]
    """
    try:
        return [kind(number) for number in text.split(",")]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise VGGError(f"--{option} takes {what} with commas between, as in {EXAMPLES[option]}, not {text!r}") from None


def parse_pixel_range(text: str | None) -> tuple[float, float] | None:
    """Parse `--pixel-range`."""
    from vggnet.images import checked_range

    return None if text is None else checked_range(numbers("pixel-range", text, float))


def inference_options(
    protocol: str | None,
    scales: str | None,
    mirror: bool | None,
    threads: int | None,
    device: str | None,
    convention: str | None,
    pixel_range: str | None = None,
    precision: str | None = None,
) -> InferenceOptions:
    """Parse the options that `Classifier` and the other tasks take as keywords."""
    return {
        "protocol": protocol,
        "scales": None if scales is None else numbers("scales", scales, int),
        "mirror": mirror,
        "threads": threads,
        "device": device,
        "precision": precision,
        "convention": convention,
        "pixel_range": parse_pixel_range(pixel_range),
    }


def prepare_torch(threads: int | None) -> None:
    """Set up Pillow and PyTorch's threads, for a command that reads images and computes in PyTorch."""
    import torch

    from vggnet import images

    images.configure_pillow()
    torch.set_num_threads(thread_count(threads))


def find_images(paths: list[Path]) -> list[Path]:
    """Set up Pillow, and return the paths with each folder replaced by its images."""
    from vggnet import images

    images.configure_pillow()
    if files := images.find(paths):
        return files
    raise VGGError(f"there are no images in {', '.join(map(str, paths))}")
