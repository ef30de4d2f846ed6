"""Exported ONNX files, run as the manual shows: their largest difference from `vgg classify`.

python benchmarks/deployment.py PHOTOS COUNT MODEL...
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import vggnet
from vggnet import images

sys.path.extend(str(Path(__file__).parent.parent / folder) for folder in ("examples", "tests/support"))
from documented import end_to_end_predictor
from onnx_predict import Predictor

EXPORTS = {
    "the example program": ({}, Predictor),
    "float16": ({"float16": True}, Predictor),
    "end to end": ({"end_to_end": True}, end_to_end_predictor),
}


def is_plain(path):
    """Whether a photo needs none of the decoding that an end-to-end graph leaves to its caller."""
    with Image.open(path) as image:
        is_opaque = not image.has_transparency_data
        return is_opaque and image.width * image.height <= 4_000_000 and not image.info.get("icc_profile")


photos = list(images.find([sys.argv[1]]))[: int(sys.argv[2])]
plain = np.array(list(map(is_plain, photos)))
print(f"{len(photos)} photos, of which {plain.sum()} are opaque, up to 4 megapixels and without a colour profile")
for model in sys.argv[3:]:
    expected = np.array([outputs for _, outputs in vggnet.Classifier(model).outputs(photos)])
    for name, (options, load) in EXPORTS.items():
        with TemporaryDirectory() as folder:
            vggnet.export(model, file := Path(folder, "model.onnx"), **options)
            found = np.array(list(map(load(file), photos)))
            errors = np.abs(found - expected).max(axis=1)
            changed = np.sum(found.argmax(axis=1) != expected.argmax(axis=1))
            print(
                f"{model}, {name}: {errors[plain].max(initial=0):.1e} on those, {errors[~plain].max(initial=0):.1e} on "
                f"the others; {changed} top answers changed; {file.stat().st_size / 1e6:.0f} MB",
                flush=True,
            )
