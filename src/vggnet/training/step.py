"""One training step: the frozen and the trainable layers, and the gradients. Validation shares them."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vggnet.architecture import Architecture, Conv, Dropout, FullyConnected, GlobalPool
from vggnet.datasets import Example
from vggnet.engine.plan import check_supported
from vggnet.errors import VGGError
from vggnet.nn.devices import autocast_dtype
from vggnet.nn.frozen import Frozen
from vggnet.nn.network import Network
from vggnet.training.context import RunContext
from vggnet.training.data.batches import DROPOUT_STREAM, BatchLoader, MicroBatch
from vggnet.training.objective import Objective, Sums
from vggnet.training.optim import Optimisers
from vggnet.utils.threads import prefetch

MAX_FEATURE_CACHE_BYTES = 2**28
MAX_FEATURE_NORM = 25
"""Up to this norm of the pooled features the recipes' learning rates hold. The default VGG-16's is about 14."""

type FeatureBatch = tuple[Tensor, Tensor]
"""The frozen layers' output for a micro-batch, and its targets."""


def first_trainable(architecture: Architecture, tune: str) -> int:
    """Return the index of the first layer that trains under the setting `tune`. A dropout just before it counts too.

    >>> from vggnet.architecture import build
    >>> vgg16 = build("vgg16")
    >>> [vgg16.names[first_trainable(vgg16, tune)] for tune in ("last-block", "head", "output")]
    ['conv5_1', 'fc6', 'drop7']
    """
    assert architecture.output_conv
    starts = {
        "all": architecture.layers[0],
        "last-block": (architecture.blocks or [architecture.head])[-1][0],
        "last-two-blocks": (architecture.blocks or [architecture.head])[-2:][0][0],
        "head": architecture.head[0],
        "output": architecture.output_conv,
    } | {layer.name: layer for layer in architecture.layers if isinstance(layer, Conv)}
    if tune not in starts:
        raise VGGError(f"tune must be one of {', '.join(starts)}, not {tune!r}")
    index = architecture.index(starts[tune].name)
    return index - 1 if index > 0 and isinstance(architecture.layers[index - 1], Dropout) else index


class FineTuneModel(nn.Module):
    """A network in two parts: `features` runs the frozen layers, if there are any, and `forward` those that train.

    `feature_norm` is the mean norm of the features on which a linear probe was fitted, if one was.
    """

    def __init__(self, net: Network, context: RunContext, tune: str, feature_norm: float | None) -> None:
        super().__init__()
        architecture = net.architecture
        depth = first_trainable(architecture, tune)
        hidden = _hidden_layers(architecture, depth) if context.recipe.freeze_hidden else []
        self._kept_in_eval = [getattr(net, name) for name in (*architecture.names[:depth], *hidden)]
        net.requires_grad_(True)
        for module in self._kept_in_eval:
            module.requires_grad_(False)
        if context.recipe.freeze_statistics:
            trunk = (module for layer in architecture.trunk_layers for module in getattr(net, layer.name).modules())
            self._kept_in_eval += [module for module in trunk if isinstance(module, nn.BatchNorm2d)]

        self.last_frozen = architecture.input_of(architecture.names[depth])
        self._frozen_activations = net.activations
        self._hidden_on_engine = hidden if context.use_engine and _gain_from_engine(architecture, hidden) else []
        deepest = self._hidden_on_engine[-1] if self._hidden_on_engine else self.last_frozen
        if deepest and context.use_engine:  # it also holds any trainable layers before that one, but never runs them
            self._frozen_activations = Frozen(net.to_model().with_layers(architecture.up_to(deepest))).activations
        self.dropout = nn.Dropout2d(context.recipe.channel_dropout if self.last_frozen else 0)
        self.net = net
        self._feature_norm = feature_norm
        self._normalises = context.recipe.predicts_classes
        self._pools_first = _has_pooled_head(net) or (
            context.recipe.freeze_hidden and _ends_in_point_layer(architecture)
        )

    def train(self, mode: bool = True) -> Self:
        """Set the mode of all but the frozen layers and the frozen batch-norm statistics."""
        super().train(mode)
        for module in self._kept_in_eval:
            module.eval()
        return self

    def features(self, images: Tensor) -> Tensor:
        """Return the frozen layers' output for (N, 3, H, W) images, or the images if nothing is frozen."""
        return self._frozen_activations(images, self.last_frozen)[self.last_frozen] if self.last_frozen else images

    def forward(self, features: Tensor) -> Tensor:
        """Return (N, classes) scores for the output of `features`. A network with boxes gives its whole last map."""
        architecture = self.net.architecture
        x = self.dropout(features)
        if not self._pools_first:
            outputs = self._run(x, self.last_frozen, architecture.score_layer)
            return outputs.mean(dim=(2, 3)) if architecture.regression == "none" else outputs
        assert architecture.output_conv
        pooled_layer = architecture.input_of(architecture.output_conv.name)
        assert pooled_layer
        pooled = self._run(x, self.last_frozen, pooled_layer).mean((2, 3), keepdim=True)
        scores = self._run(pooled, pooled_layer, architecture.score_layer).flatten(1)
        if self._feature_norm is None or not self._normalises:
            return scores
        # Scores for features of one norm, so that only their direction is learnt. No image's ranking changes.
        norms: Tensor = pooled.flatten(1).norm(dim=1, keepdim=True)
        return scores * self._feature_norm / (norms + self._feature_norm * 1e-3)

    def scale_head_grad(self) -> None:
        """Shrink the output layer's gradient for long features, since its steps grow with the square of their norm."""
        if self._pools_first and self._feature_norm and self._feature_norm > MAX_FEATURE_NORM:
            assert self.net.architecture.output_conv
            grad = self.net.get_parameter(f"{self.net.architecture.output_conv.name}.weight").grad
            assert grad is not None
            grad *= (MAX_FEATURE_NORM / self._feature_norm) ** 2

    def _run(self, x: Tensor, after: str | None, layer: str) -> Tensor:
        """Return the output of `layer`, given `x` as the output of the layer `after`."""
        architecture = self.net.architecture
        names = architecture.names[architecture.index(after) + 1 if after else 0 : architecture.index(layer) + 1]
        for is_frozen, (*_, last) in groupby(names, lambda name: name in self._hidden_on_engine):
            activations = self._frozen_activations if is_frozen else self.net.activations
            x, after = activations(x, last, after=after)[last], last
        return x


def _hidden_layers(architecture: Architecture, first: int) -> list[str]:
    """Return the head's layers before the output layer, dropout aside, unless layer `first` is in the head."""
    assert architecture.output_conv
    start, end = len(architecture.trunk_layers), architecture.index(architecture.output_conv.name)
    return [layer.name for layer in architecture.layers[start:end] if first < start and not isinstance(layer, Dropout)]


def _gain_from_engine(architecture: Architecture, hidden: Sequence[str]) -> bool:
    """Return whether these frozen layers include a fully connected one, and the engine can hold the network so far."""
    if any(isinstance(layer, FullyConnected) and layer.name in hidden for layer in architecture.head):
        with suppress(VGGError):
            check_supported(architecture.up_to(hidden[-1]), needs_grad=True)
            return True
    return False


def _ends_in_point_layer(architecture: Architecture) -> bool:
    """Return whether the last layer is a 1x1 output layer of class scores, whose input can be pooled first."""
    last = architecture.layers[-1]
    is_point = isinstance(last, FullyConnected) and last.kernel_shape == (1, 1)
    return is_point and len(architecture.layers) > 1 and architecture.regression == "none"


def _has_pooled_head(net: Network) -> bool:
    """Return whether the scores are linear in the last map's mean, which can then be taken first."""
    layers = [layer for layer in net.architecture.head if not isinstance(layer, Dropout | GlobalPool)]
    return bool(net.architecture.trunk_layers) and layers == [FullyConnected("fc8", channels=len(net.labels))]


class ValidationSums(NamedTuple):
    """The loss and the correct answers, summed over some validation images, and the sum of their weights."""

    loss: float
    correct: float
    weight: float


def validation_metrics(*parts: ValidationSums) -> dict[str, Any]:
    """Return an epoch's `val_loss` and `val_accuracy` on these images together, or None for both if there are none."""
    loss, correct, weight = map(sum, zip(*parts, strict=True))
    return {"val_loss": loss / weight if weight else None, "val_accuracy": correct / weight if weight else None}


class StageTrainer:
    """One stage's model, batches and optimisers. It computes each step's gradients, and validates."""

    def __init__(self, net: Network, context: RunContext, stage_number: int, feature_norm: float | None) -> None:
        recipe = context.recipe
        self._context = context
        self._device = context.group.device
        self.stage = recipe.stages[stage_number - 1]
        self.steps_per_epoch = len(context.data.train) // recipe.batch
        self.steps = self.steps_per_epoch * (self.stage.epochs or recipe.epochs)
        self.loader = BatchLoader(context, stage_number, net.architecture)
        self._model = FineTuneModel(net, context, self.stage.tune or recipe.tune, feature_norm).train()
        self._ddp = DistributedDataParallel(self._model) if context.group.size > 1 else None
        self.optimisers = Optimisers(net, recipe)
        dtype = autocast_dtype(self._device)
        self._autocast = partial(torch.autocast, self._device.type, dtype, enabled=dtype is not None)
        self._training_loss = Objective(context, net.architecture, training=True)
        self._validation_loss = Objective(context, net.architecture, training=False)
        self._halves = context.data.val_halves
        self._feature_caches: list[list[FeatureBatch]] = [[] for _ in self._halves]
        self._free_cache_bytes = MAX_FEATURE_CACHE_BYTES if self._model.last_frozen else 0

    def compute_gradients(self, step: int, batch: Sequence[MicroBatch]) -> list[float]:
        """Leave the whole batch's gradient in the parameters. Return this process's share of its loss and accuracy."""
        recipe, group = self._context.recipe, self._context.group
        seeds = np.random.SeedSequence([*self.loader.seed, DROPOUT_STREAM, step, group.rank])
        torch.manual_seed(seeds.generate_state(1).item())
        totals = torch.zeros(2, device=self._device)
        for part in batch:
            with self._ddp.no_sync() if self._ddp and part is not batch[-1] else nullcontext():
                loss, correct, _ = self._loss(self._ddp or self._model, self._training_loss, *self._features(part))
                (loss * group.size / recipe.batch).backward()  # type: ignore[no-untyped-call]
            totals += torch.stack([loss.detach(), correct])
        self._model.scale_head_grad()
        return (totals / recipe.batch).tolist()

    @torch.no_grad()
    def validate(self) -> list[ValidationSums]:
        """Score centre crops of each half of the validation images."""
        group = self._context.group
        if self._context.data.val:
            group.broadcast_buffers(self._model)
        self._model.eval()
        results = []
        for examples, cache in zip(self._halves, self._feature_caches, strict=True):
            batches = self._validation_features(examples, cache)
            sums = [torch.stack(self._loss(self._model, self._validation_loss, *batch)) for batch in batches]
            totals = sum((part.cpu().double() for part in sums), torch.zeros(3))  # not every device has float64
            results.append(ValidationSums(*group.all_sum(totals.tolist())))
        self._model.train()
        return results

    def _validation_features(self, examples: Sequence[Example], cache: list[FeatureBatch]) -> Iterator[FeatureBatch]:
        """Yield the examples' features. They never change, so the first ones are cached while there is room."""
        yield from cache
        for micro_batch in prefetch(self.loader.centre_crops(examples)[len(cache) :]):
            features, targets = self._features(micro_batch)
            self._free_cache_bytes -= features.nbytes + targets.nbytes
            if self._free_cache_bytes >= 0:
                cache.append((features, targets))
            yield features, targets

    def _features(self, batch: MicroBatch) -> FeatureBatch:
        with self._autocast():
            return self._model.features(batch.images(self._device)), batch.targets.to(self._device)

    def _loss(self, model: nn.Module, objective: Objective, features: Tensor, targets: Tensor) -> Sums:
        """Run the trainable layers, and score their outputs."""
        try:
            with self._autocast():
                outputs = model(features).float()
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise VGGError(
                "batch norm cannot train on one image at a time where a map has one position: "
                "raise --micro-batch or --batch"
            ) from error
        return objective(outputs, targets)
