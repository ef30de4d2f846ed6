"""The files that commands and calls work on. Whatever needs PyTorch is made in another process."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from PIL import ImageOps

from vggnet import images

FOLDER_PHOTOS, STYLE_SIDE, STYLE_STEPS = 64, 256, 5
CLASSES = "goldfish", "tench"


class Jobs:
    def __init__(self, photos, work):
        self.work, self.files = work, images.find([photos])[:FOLDER_PHOTOS]
        self.folder, self.pair = work / "classes", [work / "a.png", work / "b.png"]
        shutil.rmtree(self.folder, ignore_errors=True)
        for number, file in enumerate(self.files):
            (own := self.folder / CLASSES[number % 2]).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, own / f"{number}{file.suffix}")
        for file, copy in zip(self.files, self.pair, strict=False):
            ImageOps.fit(images.read(file), (512, 512)).save(copy)
        with ProcessPoolExecutor(1, get_context("spawn")) as elsewhere:
            self.ncnn, self.levels = elsewhere.submit(_prepare, work).result()


def _prepare(work):
    from peers import networks
    from peers.runtimes import Runtimes

    import vggnet
    from vggnet.style.sizes import schedule

    (work / "vgg16").mkdir(exist_ok=True)
    stem = Runtimes(networks.twin(vggnet.load("vgg16"), "vgg16"), work / "vgg16").for_ncnn()
    levels = schedule((512, 512), STYLE_SIDE, STYLE_STEPS)
    return stem, [f"{width},{height},{steps}" for (width, height), steps in levels]
