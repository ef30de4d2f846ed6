"""From a folder of photos to a model file."""

from vggnet.training.history import Epoch
from vggnet.training.recipes import RECIPES, Recipe, Stage
from vggnet.training.running import Result, train

__all__ = ["RECIPES", "Epoch", "Recipe", "Result", "Stage", "train"]
