"""The training loop: stages, epochs and steps, with what is written along the way, and stopping on Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from vggnet.errors import VGGError
from vggnet.nn.network import Network
from vggnet.training import metrics
from vggnet.training.checkpoint import Checkpoint, Identity, TrainState
from vggnet.training.context import RunContext
from vggnet.training.metrics import Epoch, select_epoch
from vggnet.training.objective import chance_loss, measure_name
from vggnet.training.optim import count_plateaus, lr_factor
from vggnet.training.probe import refit_output_layer
from vggnet.training.recipes import write_recipe
from vggnet.training.run_folder import RunFolder
from vggnet.training.step import StageTrainer, ValidationSums, validation_metrics
from vggnet.utils.progress import Progress
from vggnet.utils.text import format_count
from vggnet.utils.threads import prefetch
from vggnet.weights.formats import native

MAX_LOSS_OVER_CHANCE = 100
"""A run has diverged if its loss is this many times that of a guess."""


@dataclass
class TrainingLoop:
    """Trains `net` from `state` to the end of the last stage. Every process runs it, and rank 0 writes the files."""

    net: Network
    context: RunContext
    folder: RunFolder
    identity: Identity
    state: TrainState
    checkpoint_seconds: float
    progress: Progress
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._tensorboard = metrics.TensorBoardLog(self.folder.path, self.state.total_steps)
        self._checkpoint_time = time.monotonic()
        self._start_time = time.monotonic() - self.state.seconds
        self._epochs_written = 0

    def prepare_folder(self, base_recipe: str, resumes: bool) -> None:
        """Write the run's first files. The checkpoint comes first, since it marks them as an unfinished run's."""
        recipe, data = self.context.recipe, self.context.data
        self.folder.clear_drafts()
        if not resumes:
            self.folder.check_not_cleared((recipe.model, recipe.init_from))
            self.folder.clear()
            self._write_checkpoint({})
        write_recipe(base_recipe, recipe, self.folder.recipe)
        if data.held_out and data.val:
            self.folder.write_held_out(data.relative_name(example.path) for example in data.val)

    def run(self, optimiser_state: Mapping[str, Tensor]) -> None:
        """Train the remaining stages, and write each one's model. On Ctrl-C, write a checkpoint and raise it again."""
        state, recipe = self.state, self.context.recipe
        self._run_stages(optimiser_state)
        if not self.context.selects_epoch:
            if recipe.refit and state.feature_length is not None:  # an output layer that the model brought stays
                refit_output_layer(self.net, self.context, self.progress)
            self._save(self.folder.stage_model(state.stage))
        self.context.group.run_on_rank0(self._finish)

    def _run_stages(self, optimiser_state: Mapping[str, Tensor]) -> None:
        """Take every remaining step. The last stage's copy of the frozen layers is freed on return."""
        state, recipe = self.state, self.context.recipe
        with defer_interrupts(self.say) as interrupted:
            for number in range(state.stage, len(recipe.stages) + 1):
                if number > state.stage:
                    state.stage, state.step = number, 0
                    optimiser_state = {}
                trainer = StageTrainer(self.net, self.context, number, state.feature_length)
                trainer.optimisers.load_state_dict(optimiser_state)
                self.net.protocol = self.context.test_protocol(trainer.stage)
                self.say(self._describe_stage(trainer))
                steps = self._steps(trainer, interrupted)
                for _ in self.progress(steps, total=trainer.steps - state.step, unit=" steps"):
                    pass
                if not self.context.selects_epoch and number < len(recipe.stages):
                    self._save(self.folder.stage_model(number))
            if any(self.context.group.all_sum([interrupted.is_set()])):  # during the very last step
                self._stop(trainer)

    def _steps(self, trainer: StageTrainer, interrupted: threading.Event) -> Iterator[None]:
        """Take the stage's remaining steps, and yield after each."""
        state, recipe, group = self.state, self.context.recipe, self.context.group
        loads = (partial(trainer.loader.training_batch, step) for step in range(state.step, trainer.steps))
        for batch in prefetch(loads):
            if count_plateaus(recipe, state.stage_epochs) > recipe.drops:
                return
            shares = trainer.compute_gradients(state.step, batch)
            is_due = group.is_rank0 and time.monotonic() - self._checkpoint_time >= self.checkpoint_seconds
            # The two flags ride along, so that all processes save or stop after the same step.
            loss, accuracy, must_save, must_stop = group.all_sum([*shares, is_due, interrupted.is_set()])
            self._check_loss(loss, state.total_steps + 1)
            factor = trainer.stage.lr_factor * lr_factor(recipe, state.step, trainer.steps, state.stage_epochs)
            trainer.optimisers.step(factor)
            self._record_step({"train/lr": factor * recipe.lr, "train/loss": loss, "train/accuracy": accuracy})
            if state.step % trainer.steps_per_epoch == 0:
                self._end_epoch(trainer)
            if must_stop:
                self._stop(trainer)
            if must_save:
                group.run_on_rank0(partial(self._save_progress, trainer))
            yield

    def _stop(self, trainer: StageTrainer) -> NoReturn:
        self.context.group.run_on_rank0(partial(self._save_progress, trainer))
        self.say(f"stopped after step {self.state.total_steps:,}: the same command goes on from there")
        raise KeyboardInterrupt

    def _check_loss(self, loss: float, step: int) -> None:
        """Stop a run that has diverged."""
        recipe = self.context.recipe
        if not loss < MAX_LOSS_OVER_CHANCE * chance_loss(self.context):  # NaN fails too
            raise VGGError(
                f"the training diverged: the loss is {loss:.3g} at step {step}. Start again with --overwrite and a "
                f"lower learning rate, such as --lr {recipe.lr / 10:.2g}; --warmup 0.1 or batch norm also helps"
            )

    def _record_step(self, scalars: Mapping[str, float]) -> None:
        """Count a step, whose scalars are in the order of `TrainState.sums`."""
        state = self.state
        state.step += 1
        state.total_steps += 1
        state.sums = [total + value for total, value in zip(state.sums, scalars.values(), strict=True)]
        if self.context.group.is_rank0:
            self._tensorboard.add_scalars(state.total_steps, scalars)

    def _end_epoch(self, trainer: StageTrainer) -> None:
        """Validate, record the epoch, and save the weights if they are the ones to keep."""
        state, recipe, group = self.state, self.context.recipe, self.context.group
        halves = trainer.validate()
        lr, loss, accuracy = (total / trainer.steps_per_epoch for total in state.sums)
        position = state.stage, state.step // trainer.steps_per_epoch, state.total_steps
        epoch = Epoch(*position, time.monotonic() - self._start_time, lr, loss, accuracy, **validation_metrics(*halves))
        self._check_loss(epoch.val_loss or 0, state.total_steps)
        state.epochs.append(epoch)
        state.sums = [0.0] * 3
        self.say(epoch.describe(measure_name(self.context)))
        if group.is_rank0:
            self._tensorboard.add_scalars(epoch.step, {"val/loss": epoch.val_loss, "val/accuracy": epoch.val_accuracy})
        if self.context.selects_epoch:
            if select_epoch(state.stage_epochs, recipe.keep) is epoch:
                self._save(self.folder.stage_model(state.stage))
            if state.stage == len(recipe.stages):
                self._choose_by_halves(epoch, halves)

    def _choose_by_halves(self, epoch: Epoch, halves: Sequence[ValidationSums]) -> None:
        """Save the weights for each half of the validation images on which this epoch is the best so far."""
        latest = [epoch._replace(**validation_metrics(half)) for half in halves]
        earlier = self.state.chosen_by_halves or latest
        self.state.chosen_by_halves = [select_epoch(pair, "best") for pair in zip(earlier, latest, strict=True)]
        for chosen, path in zip(self.state.chosen_by_halves, self.folder.half_models, strict=True):
            if chosen.step == epoch.step:
                self._save(path)

    def _save(self, path: Path) -> None:
        self.context.group.run_on_rank0(lambda: native.write(self.context.to_model(self.net), path))

    def _finish(self) -> None:
        self._write_metrics()
        if self.context.selects_epoch and not self.state.chosen_by_halves:
            # The checkpoint had no such record, and no epoch was left. No image chose the last weights.
            for path in self.folder.half_models:
                native.write(self.context.to_model(self.net), path)
        if self.context.recipe.folds:  # which come next, and take long
            self._write_checkpoint({})

    def _save_progress(self, trainer: StageTrainer) -> None:
        self._write_metrics()
        self._write_checkpoint(trainer.optimisers.state_dict())

    def _write_checkpoint(self, optimiser_state: dict[str, Tensor]) -> None:
        self.state.seconds = time.monotonic() - self._start_time
        checkpoint = Checkpoint(self.identity, self.context.stats, self.state, self.net.state_dict(), optimiser_state)
        checkpoint.write(self.folder.checkpoint)
        self._checkpoint_time = time.monotonic()

    def _write_metrics(self) -> None:
        self._tensorboard.flush()
        epochs = self.state.epochs
        if len(epochs) != self._epochs_written:
            self._epochs_written = len(epochs)
            metrics.save_history(epochs, self.folder.history)
            title = f"{self.net.architecture.name} on {len(self.context.data.train):,} images"
            metrics.save_curves(epochs, self.context.recipe.keep, title, measure_name(self.context), self.folder.curves)

    def _describe_stage(self, trainer: StageTrainer) -> str:
        recipe = self.context.recipe
        prefix = f"stage {self.state.stage} of {len(recipe.stages)}: " if len(recipe.stages) > 1 else ""
        parameters = sum(parameter.numel() for parameter in self.net.parameters() if parameter.requires_grad)
        scales = " to ".join(map(str, trainer.stage.scales))
        bound = "at most " if recipe.schedule == "plateau" else ""
        copied = f" (started from layers of {recipe.init_from})" if recipe.init_from and self.state.stage == 1 else ""
        return (
            f"{prefix}{self.net.architecture.name}{copied} with {parameters:,} trainable parameters, for {bound}"
            f"{format_count(trainer.steps, 'step')} of {recipe.batch} images, resized to a shorter side of {scales}"
        )


@contextmanager
def defer_interrupts(say: Callable[[str], None]) -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event, so that a run stops where its weights and optimiser agree.

    A second Ctrl-C stops it at once. A second SIGTERM does not, since `timeout` and schedulers send theirs twice.
    """
    interrupted = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in numbers}

    def on_signal(number: int, frame: object) -> None:
        interrupted.set()
        if number == signal.SIGINT:
            signal.signal(number, previous_handlers[signal.SIGINT])
        with suppress(OSError, RuntimeError):  # Ctrl-C may have ended a `tee`, or come in the middle of a write
            say("stopping after this step; Ctrl-C again stops at once, and loses the work since the last checkpoint")

    for number, handler in previous_handlers.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, on_signal)
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
