"""What stays the same throughout a run."""

from dataclasses import dataclass

from vggnet.training.data import Data
from vggnet.training.reader import Reader
from vggnet.training.recipes import Recipe
from vggnet.training.survey import Survey
from vggnet.training.team import Team


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    data: Data
    survey: Survey
    reader: Reader
    team: Team
    on_engine: bool
