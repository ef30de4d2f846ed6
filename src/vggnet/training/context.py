"""What stays the same throughout a run, and what every part of training is handed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vggnet.datasets import Example
from vggnet.errors import PictureError
from vggnet.images import Picture
from vggnet.images.protocols import Protocol
from vggnet.nn.network import Network
from vggnet.tasks.members import InferenceOptions
from vggnet.tasks.results import Results
from vggnet.training.calibration import Calibrator, with_rescaled_scores
from vggnet.training.data.dataset import TrainingData
from vggnet.training.data.reader import ImageReader, LostImageError
from vggnet.training.data.statistics import DatasetStats
from vggnet.training.distributed import ProcessGroup
from vggnet.training.settings import Recipe, TrainingStage
from vggnet.utils.progress import Progress
from vggnet.weights import Model, Task


@dataclass(frozen=True)
class RunContext:
    """A run's final recipe, its images and its processes."""

    recipe: Recipe
    data: TrainingData
    stats: DatasetStats
    reader: ImageReader
    group: ProcessGroup
    use_engine: bool
    """Whether layers run on the CPU engine in place of PyTorch's kernels."""
    task: Task

    @property
    def selects_epoch(self) -> bool:
        """Whether the validation images decide which epoch's weights are kept."""
        return self.recipe.keep == "best" and bool(self.data.val)

    @cached_property
    def balances(self) -> bool:
        """Whether the classes differ in size, and are to count the same."""
        counts = [self.data.counts(part) for part in (self.data.train, self.data.val)]
        return self.recipe.balance and self.recipe.predicts_classes and any(np.ptp(part) > 0 for part in counts)

    @property
    def inference_options(self) -> InferenceOptions:
        """The options with which a task runs on this run's threads and device."""
        return {"threads": self.reader.threads, "device": str(self.group.device)}

    def run_task[T](
        self, task: Callable[[Iterable[Picture]], Results[T]], examples: Sequence[Example], progress: Progress
    ) -> Iterator[T]:
        """Yield a task's result for each example's image. One that cannot be read stops the run."""
        paths = [example.path for example in examples]
        results = progress(task(map(self.reader.picture, paths)), total=len(paths), unit=" images")
        for path, (_, result) in zip(paths, results, strict=True):
            if isinstance(result, PictureError):
                raise LostImageError.of(path, result)
            yield result

    def calibrator(self, trained_on: Sequence[Example]) -> Calibrator:
        """Return the calibrator for a model that has learnt from these examples."""
        is_multi_label = self.data.task == "multi-label"
        return Calibrator.for_counts(self.data.counts(trained_on), len(trained_on), is_multi_label, self.recipe.balance)

    def to_model(self, net: Network) -> Model:
        """Return the network as a model file holds it: with its task, and with numbers in their own unit."""
        model = replace(net.to_model(), task=self.task)
        if self.task.name == "regress":
            mean, std = self.data.target_moments
            model = with_rescaled_scores(model, std, mean)
        return model

    def test_protocol(self, stage: TrainingStage) -> Protocol:
        """Return the protocol that the stage's model file records."""
        mirror = self.recipe.flip and self.recipe.protocol != "center"
        # Calibration acts on an image's scores, so its views are averaged before the softmax.
        averages_scores = self.recipe.calibrate
        return Protocol(self.recipe.protocol, (stage.test_scale,), mirror, averages_scores, self.recipe.pixel_range)
