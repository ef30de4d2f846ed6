"""The VGG networks (Simonyan & Zisserman, arXiv 1409.1556), the paper's methods, and a fast engine to run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vggnet.analysis import describe as describe
    from vggnet.errors import PictureError as PictureError
    from vggnet.errors import VGGError as VGGError
    from vggnet.nn.accelerate import accelerate as accelerate
    from vggnet.nn.detection import Backbone as Backbone
    from vggnet.nn.detection import RegionHead as RegionHead
    from vggnet.nn.factory import create as create
    from vggnet.nn.factory import fuse as fuse
    from vggnet.nn.factory import load as load
    from vggnet.nn.factory import save as save
    from vggnet.nn.freeze import freeze as freeze
    from vggnet.nn.frozen import Frozen as Frozen
    from vggnet.nn.grow import grow as grow
    from vggnet.nn.init import start_from as start_from
    from vggnet.nn.inputs import preprocess as preprocess
    from vggnet.nn.losses.modules import DISTS as DISTS
    from vggnet.nn.losses.modules import LPIPS as LPIPS
    from vggnet.nn.losses.modules import PerceptualLoss as PerceptualLoss
    from vggnet.nn.network import Network as Network
    from vggnet.style import stylize as stylize
    from vggnet.tasks.answers import Prediction as Prediction
    from vggnet.tasks.classify import Classifier as Classifier
    from vggnet.tasks.compare import Comparer as Comparer
    from vggnet.tasks.embed import Embedder as Embedder
    from vggnet.tasks.embed import embed as embed
    from vggnet.tasks.evaluate.evaluator import evaluate as evaluate
    from vggnet.tasks.locate.locator import Locator as Locator
    from vggnet.training.svm import train_svm as train_svm
    from vggnet.training.train import train as train
    from vggnet.weights.export import export as export

# Names are imported on first use, since importing torch takes longer than classifying a photo.
_HOMES = {
    "Backbone": "nn.detection",
    "Classifier": "tasks.classify",
    "Comparer": "tasks.compare",
    "DISTS": "nn.losses.modules",
    "Embedder": "tasks.embed",
    "Frozen": "nn.frozen",
    "LPIPS": "nn.losses.modules",
    "Locator": "tasks.locate.locator",
    "Network": "nn.network",
    "PerceptualLoss": "nn.losses.modules",
    "PictureError": "errors",
    "Prediction": "tasks.answers",
    "RegionHead": "nn.detection",
    "VGGError": "errors",
    "accelerate": "nn.accelerate",
    "create": "nn.factory",
    "describe": "analysis",
    "embed": "tasks.embed",
    "evaluate": "tasks.evaluate.evaluator",
    "export": "weights.export",
    "freeze": "nn.freeze",
    "fuse": "nn.factory",
    "grow": "nn.grow",
    "load": "nn.factory",
    "preprocess": "nn.inputs",
    "save": "nn.factory",
    "start_from": "nn.init",
    "stylize": "style",
    "train": "training.train",
    "train_svm": "training.svm",
}


def __dir__() -> list[str]:
    return sorted(_HOMES)


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = __dir__()

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
