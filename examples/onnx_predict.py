"""Run a model from `vgg export` in ONNX Runtime, with the preprocessing and the outputs of `vgg classify`.

It needs NumPy, Pillow and onnxruntime, and not vggnet. For HEIC files, call `pillow_heif.register_heif_opener()` first.
For 16-bit grey images, the model must record a pixel range. Only `--end-to-end` applies decision thresholds.

python examples/onnx_predict.py MODEL.onnx IMAGE...
"""

import json
import sys
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageChops, ImageCms, ImageOps

LARGE_PIXELS = 4_000_000
"""A photo with more pixels is shrunk as it is decoded."""


class Predictor:
    """Gives an image's probabilities or predicted numbers, one for each of `metadata["labels"]`."""

    def __init__(self, model: str | Path) -> None:
        self.session = onnxruntime.InferenceSession(model)
        self.metadata = {k: json.loads(v) for k, v in self.session.get_modelmeta().custom_metadata_map.items()}
        self.input = self.session.get_inputs()[0]
        if self.input.name != "image":
            raise ValueError("this model does its own preprocessing: pass it the photo's pixels directly")
        if self.metadata["protocol"] not in ("center", "dense") or "image_width" in self.metadata:
            raise ValueError("this model takes several crops or a non-square input: export it with --end-to-end")

    def __call__(self, path: str | Path) -> np.ndarray:
        batches = (self.views(path, scale) for scale in self.metadata["scales"])
        logits = np.concatenate([self.session.run(["scores"], {"image": batch})[0] for batch in batches])
        if self.metadata["averages_scores"]:
            logits = logits.mean(axis=0, keepdims=True)
        return activate(logits, self.metadata["task"]).mean(axis=0)

    def views(self, path: str | Path, scale: int) -> np.ndarray:
        """Return the (N, C, H, W) batch for one scale: the image or its centre crop, and perhaps its mirror image."""
        photo = read(path, scale, self.metadata.get("pixel_range")).convert("L" if self.input.shape[1] == 1 else "RGB")
        if self.metadata["protocol"] == "center":
            size = self.metadata["size"]
            left, top = (round((side - size) / 2) for side in photo.size)
            photo = photo.crop((left, top, left + size, top + size))
        x = np.atleast_3d(photo).transpose(2, 0, 1) / np.float32(255)
        return np.stack([x, x[..., ::-1]] if self.metadata["mirror"] else [x])


def activate(logits: np.ndarray, task: str) -> np.ndarray:
    """Apply the softmax for classes, the sigmoid for a multi-label model, and nothing for regression."""
    if task == "classify":
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits)) if task == "multi-label" else logits


def read(path: str | Path, scale: int, pixel_range: list[float] | None = None) -> Image.Image:
    """Return the image as upright sRGB on white, with a shorter side of `scale`."""
    photo = Image.open(path)
    if photo.mode.startswith(("I", "F")):
        if not pixel_range:
            raise ValueError(f"{path} has more than 8 bits, and the model records no pixel range")
        photo = Image.fromarray(np.uint8(np.interp(photo, pixel_range, (0, 255)).round()))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    if photo.width * photo.height > LARGE_PIXELS:
        size = resized_size(photo, scale)
        draft = photo.draft(None, [2 * side for side in size])
        photo = photo.resize(size, Image.BILINEAR, draft and draft[1])
    photo = to_srgb(ImageOps.exif_transpose(photo))
    return photo.resize(resized_size(photo, scale), Image.BILINEAR)


def resized_size(photo: Image.Image, scale: int) -> list[int]:
    """Return the width and height at which the photo's shorter side is `scale`."""
    return [side * scale // min(photo.size) for side in photo.size]


def to_srgb(photo: Image.Image) -> Image.Image:
    """Apply the photo's colour profile, unless it is missing, does not fit, or is sRGB to within one level."""
    plain = photo.convert("RGB")
    with suppress(KeyError, ImageCms.PyCMSError):
        profiles = BytesIO(photo.info["icc_profile"]), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(photo, *profiles, outputMode="RGB")
        if np.max(ImageChops.difference(converted, plain)) > 1:
            return converted
    return plain


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    predict = Predictor(sys.argv[1])
    for image in sys.argv[2:]:
        outputs = predict(image)
        names = predict.metadata["labels"] or range(len(outputs))
        print(image)
        for index in np.argsort(-outputs)[:5]:
            print(f"  {outputs[index]:8.3f}  {names[index]}")
