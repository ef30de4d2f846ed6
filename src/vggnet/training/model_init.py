"""The network that a run starts from: new or trained weights, with the recipe's head."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from vggnet.architecture import Architecture, canonical_name, resolve
from vggnet.architecture.layers import BatchNorm, Conv, Dropout, FullyConnected, GlobalMaxPool, GlobalPool, Layer, ReLU
from vggnet.errors import VGGError
from vggnet.images import check_channels
from vggnet.nn.accelerate import accelerate
from vggnet.nn.factory import create, load
from vggnet.nn.grow import grow
from vggnet.nn.init import convention_for, copy_layers, start_from
from vggnet.nn.network import Network
from vggnet.training.calibration import last_linear_layer
from vggnet.training.checkpoint import Checkpoint, TrainState
from vggnet.training.context import RunContext
from vggnet.training.data.batches import BatchLoader
from vggnet.training.probe import fit_linear_probe
from vggnet.training.settings import Recipe
from vggnet.training.step import first_trainable
from vggnet.utils.progress import Progress
from vggnet.weights import hub

SHAPE_SETTINGS = "width", "blocks", "batch_norm", "hidden"
LOCAL_HEAD_LAYERS = 2
LOCAL_HEAD_CHANNELS = 256


class ModelInit:
    """Makes the network to train. It opens its models before the images are read, to refuse a wrong one at once."""

    def __init__(self, recipe: Recipe, unsaved: Mapping[str, Network]) -> None:
        """`unsaved` has the networks that the recipe names by files which are not written yet."""

        def opened(source: str) -> Network:
            return unsaved[source] if source in unsaved else load(source, convention=recipe.convention)

        is_name = canonical_name(recipe.model) is not None
        has_weights = recipe.pretrained if is_name else Path(recipe.model).suffix.lower() != ".json"
        shape: dict[str, Any] = {key: value for key in SHAPE_SETTINGS if (value := getattr(recipe, key)) is not None}
        _check_settings(recipe, has_weights, shape)
        self._trained = opened(recipe.model) if has_weights else None
        self._shallower = opened(recipe.init_from) if recipe.init_from else None
        self.architecture = self._trained.architecture if self._trained else resolve(recipe.model, **shape)
        check_channels(self.architecture)
        self.architecture.check_square("training")
        protocol = self._trained.protocol if self._trained else None
        self.pixel_range = protocol.pixel_range if protocol else None
        """The range that the trained model records."""

    def prepare(self, context: RunContext, saved: Checkpoint | None, progress: Progress) -> tuple[Network, TrainState]:
        """Return the network on its device, and the state to start from: new ones, or the checkpoint's."""
        recipe, group = context.recipe, context.group
        if recipe.batch <= (group.size - 1) * recipe.mix_size:
            raise VGGError(f"a batch of {recipe.batch} cannot be shared among {group.size} processes: raise it")
        torch.manual_seed(recipe.seed)
        net = self._build(context)
        needs_probe = recipe.probe and not (saved or self._keeps_output_layer(net, context))
        if recipe.grow:
            net = grow(net, recipe.grow, None if saved else _first_images(net, context))
        for stage in recipe.stages:
            first_trainable(net.architecture, stage.tune or recipe.tune)  # refused now, and not when its stage comes
        if saved:
            net.load_state_dict(saved.weights)
        net.to(group.device)
        state = saved.state if saved else TrainState()
        if needs_probe:
            state.feature_length, state.calibration = fit_linear_probe(net, context, progress)
        return accelerate(net) if context.use_engine else net, state

    def _build(self, context: RunContext) -> Network:
        """Return the network with the recipe's head. Its weights are copied, or drawn from PyTorch's generator."""
        recipe, classes = context.recipe, context.data.classes
        assert recipe.size is not None
        architecture = _with_recipe_head(self.architecture, recipe)
        if context.task.name == "regress" and not last_linear_layer(architecture):
            raise VGGError("regression needs a head that ends in a linear layer with a bias: choose the head local")
        dropout: dict[str, Any] = {} if recipe.dropout is None else {"dropout": recipe.dropout}
        net = create(
            architecture, labels=classes, init=recipe.init, size=recipe.size, regression=recipe.regression, **dropout
        )
        output_name = getattr(net.architecture.output_conv, "name", "")
        if recipe.localises and output_name:
            getattr(net, output_name).weight.detach()[len(classes) :] = 0  # random boxes take long to unlearn
        net.convention = convention_for(recipe.init, context.stats.convention).for_channels(architecture.in_channels)
        if self._shallower:
            start_from(net, self._shallower)
        if trained := self._trained:
            net.convention = trained.convention
            shared = [name for name in net.architecture.names if name in trained.architecture.names]
            copy_layers(net, trained, [name for name in shared if name != output_name])
            if self._keeps_output_layer(net, context):
                rows = None if trained.architecture.regression == recipe.regression else len(classes)
                for role, tensor in getattr(net, output_name).state_dict().items():
                    tensor[:rows] = getattr(trained, output_name).state_dict()[role][:rows]
        return net

    def _keeps_output_layer(self, net: Network, context: RunContext) -> bool:
        """Return whether `net` takes the trained output layer: its labels and the layers before it are the same.

        A regression's is in the unit of its numbers, and training needs another.
        """
        trained = self._trained
        if not trained or not trained.task.name == context.task.name != "regress":
            return False
        return trained.labels == net.labels and trained.architecture.names == net.architecture.names


def _first_images(net: Network, context: RunContext) -> torch.Tensor:
    """Return rank 0's first micro-batch, as a typical input."""
    loader = BatchLoader(context, 1, net.architecture)
    return context.group.run_on_rank0(lambda: loader.training_batch(0)[0].images(torch.device("cpu")))


def _check_settings(recipe: Recipe, has_weights: bool, shape_settings: Collection[str]) -> None:
    """Refuse settings that would have no effect on this kind of model."""
    name = canonical_name(recipe.model)
    hint = "to train from scratch, choose the recipe modern or paper"
    if recipe.pretrained and (not has_weights or (name and not hub.is_published(name))):
        raise VGGError(f"there are no weights for {recipe.model}: {hint}")
    if has_weights and (shape_settings or recipe.init_from):
        setting = next(iter(shape_settings), "init_from")
        raise VGGError(f"{setting} does not go with the trained weights of {recipe.model}: {hint}")
    if not has_weights and (recipe.grow or recipe.tune != "all"):
        raise VGGError(f"{'grow' if recipe.grow else 'tune'} needs trained weights: give a model file")
    if recipe.convention and not (has_weights or recipe.init_from):
        raise VGGError("convention describes trained weights: give a model file, or leave it out")
    if recipe.hidden and recipe.head != "own":
        raise VGGError(f"a {recipe.head} head has no fc6 or fc7: leave out hidden, or choose the head own")


def _with_recipe_head(architecture: Architecture, recipe: Recipe) -> Architecture:
    """Return the architecture with the head that the recipe asks for.

    A new head ends in a linear layer at each position of the last map. Averaging its scores equals pooling first.
    """
    has_hidden_layers = sum(isinstance(layer, Conv) for layer in architecture.head) > 1
    if recipe.head == "local" or not architecture.head or (recipe.head == "pooled" and has_hidden_layers):
        hidden = _local_head_layers() if recipe.head == "local" else ()
        layers = (*architecture.trunk_layers, *hidden, Dropout("drop", rate=0.0), FullyConnected("fc8", channels=1))
        architecture = architecture.with_layers(layers)
    if recipe.localises:  # boxes need positions, and the class scores are averaged over them anyway
        if any(isinstance(layer, GlobalMaxPool) for layer in architecture.layers):
            raise VGGError(
                "a head behind a global max-pool cannot learn boxes: give the model a new one, with head=local"
            )
        return architecture.with_layers(layer for layer in architecture.layers if not isinstance(layer, GlobalPool))
    return architecture


def _local_head_layers() -> Iterator[Layer]:
    """Yield 3x3 layers that see a large object whole from its middle. Batch norm suits them to any features' scale."""
    for number in range(1, LOCAL_HEAD_LAYERS + 1):
        yield FullyConnected(f"local{number}", channels=LOCAL_HEAD_CHANNELS, kernel=3, padding=1)
        yield from (BatchNorm(f"bn_local{number}"), ReLU(f"relu_local{number}"))
