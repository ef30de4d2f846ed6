"""The files that the tasks work on. Whatever needs PyTorch is made in another process."""

import csv
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from PIL import ImageFilter, ImageOps

from vggnet import images

CLASSES = "goldfish", "tench"
STYLE_SIDES, STYLE_STEPS = (128, 384), 3


class Jobs:
    """The labels are made up, since the time does not depend on them."""

    def __init__(self, photos, work):
        self.photos, self.root = images.find([photos]), work / "jobs"
        shutil.rmtree(self.root, ignore_errors=True)
        self.root.mkdir()
        self.trunk = self.root / "trunk.safetensors"
        with ProcessPoolExecutor(1, get_context("spawn")) as elsewhere:
            self.ncnn, self.style_levels = elsewhere.submit(_prepare, work, self.trunk).result()

    def class_folders(self, count):
        """A folder of this many photos in two classes, and their paths."""
        folder = self.root / f"{count} photos"
        files = [folder / CLASSES[i % 2] / f"{i}{photo.suffix}" for i, photo in enumerate(self.photos[:count])]
        for photo, file in zip(self.photos, files, strict=False):
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(photo, file)
        return folder, files

    def table(self, task, training, validation):
        """A folder of photos, and a table with each one's name, split and targets."""
        folder, files = self.class_folders(training + validation)
        columns, targets = {
            "classify": (CLASSES, lambda i: (1 - i % 2, i % 2)),
            "multi-label": (CLASSES, lambda i: (i % 2, i // 2 % 2)),
            "regress": (["weight"], lambda i: [i % 5 / 2]),
        }[task]
        with (table := self.root / f"{task} {training}.csv").open("w", newline="") as text:
            rows = (
                [file.relative_to(folder), "train" if i < training else "val", *targets(i)]
                for i, file in enumerate(files)
            )
            csv.writer(text).writerows([["file", "split", *columns], *rows])
        return folder, table

    def pairs(self, count, side):
        """Square photos in one folder, each with the same blurred in another."""
        pairs = [[self.root / f"{count} {name}" / f"{i}.png" for name in ("sharp", "blurred")] for i in range(count)]
        for photo, pair in zip(self.photos, pairs, strict=False):
            image = ImageOps.fit(images.read(photo), (side, side))
            for file, one in zip(pair, (image, image.filter(ImageFilter.BLUR)), strict=True):
                file.parent.mkdir(exist_ok=True)
                one.save(file)
        return pairs


def _prepare(work, trunk):
    """Compile the kernels and save VGG-16's trunk. Return the stem of ncnn's files, and `stylize`'s levels by side."""
    from peers import networks
    from peers.runtimes import Runtimes

    import vggnet
    from vggnet.engine.cpu.runtime import compiler
    from vggnet.style.sizes import schedule

    for kernel, *_ in compiler.LIBRARIES.values():
        compiler.compiled(kernel)
    vggnet.save(vggnet.load("vgg16", head=False), trunk)
    (work / "vgg16").mkdir(exist_ok=True)
    stem = Runtimes(networks.twin(vggnet.load("vgg16"), "vgg16"), work / "vgg16").for_ncnn()
    return stem, {
        side: [f"{width},{height},{steps}" for (width, height), steps in schedule((512, 512), side, STYLE_STEPS)]
        for side in STYLE_SIDES
    }
