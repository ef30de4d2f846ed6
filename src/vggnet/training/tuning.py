"""A network in two parts: the frozen layers, and those that learn."""

from torch import Tensor, nn

from vggnet.architecture import Architecture, Conv, Dropout
from vggnet.errors import VGGError
from vggnet.frozen import Frozen
from vggnet.network import Network
from vggnet.training.recipes import Recipe, Stage


def first_tuned(architecture: Architecture, tune: str) -> int:
    """The index of the first layer that learns."""
    assert architecture.output_conv
    parts = {
        "all": architecture.layers[0],
        "last-block": (architecture.blocks or [architecture.head])[-1][0],
        "head": architecture.head[0],
        "output": architecture.output_conv,
    }
    convs = {layer.name: layer for layer in architecture.layers if isinstance(layer, Conv)}
    if tune not in parts | convs:
        raise VGGError(f"tune must be one of {', '.join(parts | convs)}, not {tune!r}")
    index = architecture.index((parts | convs)[tune].name)
    return index - (index > 0 and isinstance(architecture.layers[index - 1], Dropout))


class Tuned(nn.Module):
    """Scores from what `features` makes of pictures, which is the frozen layers' output."""

    def __init__(self, net: Network, recipe: Recipe, stage: Stage, on_engine: bool) -> None:
        super().__init__()
        names, first = net.architecture.names, first_tuned(net.architecture, stage.tune or recipe.tune)
        self._fixed = [getattr(net, name) for name in names[:first]]
        net.requires_grad_(True)
        for module in self._fixed:
            module.requires_grad_(False)
        if recipe.freeze_statistics:
            self._fixed += [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]
        self.after = names[first - 1] if first else None
        model = net.to_model() if first and on_engine else None
        self._frozen = (Frozen(model.with_layers(model.architecture.layers[:first])) if model else net).activations
        self.dropout = nn.Dropout2d(recipe.channel_dropout if first else 0)
        self.net = net

    def train(self, mode: bool = True) -> "Tuned":
        super().train(mode)
        for module in self._fixed:
            module.eval()
        return self

    def features(self, pictures: Tensor) -> Tensor:
        return self._frozen(pictures, self.after)[self.after] if self.after else pictures

    def forward(self, features: Tensor) -> Tensor:
        name = self.net.architecture.score_layer
        return self.net.activations(self.dropout(features), name, after=self.after)[name].mean(dim=(2, 3))
