"""The plots of an architecture show its description's numbers."""

from matplotlib.colors import to_hex

import vggnet
from vggnet import plots
from vggnet.architecture import Architecture, Conv, GlobalMaxPool
from vggnet.architecture.layers import KINDS
from vggnet.plots.networks import ADDED_KEY, HIDDEN_LAYERS, KEYS_BY_KIND, TIMES


def test_charts_plot_the_descriptions_numbers():
    comparison = vggnet.describe("vgg19").against("vgg16")
    heights = [sum(bar.get_height() for bar in axes.patches) for axes in plots.costs(comparison).axes]
    total = comparison.after.total
    assert heights == [total.parameters, total.macs, total.training_bytes]
    assert [line.get_ydata()[-1] for line in plots.receptive_field(comparison).axes[0].lines] == [252, 196, 224]


def test_a_comparison_marks_the_added_layers():
    axes = plots.costs(vggnet.describe("vgg19").against("vgg16")).axes[-1]
    bars = zip(axes.get_xticklabels(), axes.patches, strict=True)
    marked = [label.get_text() for label, bar in bars if to_hex(bar.get_facecolor()) == ADDED_KEY.colour]
    assert marked == ["conv3_4", "conv4_4", "conv5_4"]


def test_the_picture_names_input_channels_dilation_and_a_global_maximum():
    layers = Conv("wide", channels=8, dilation=2, padding=2), GlobalMaxPool("top")
    figure = plots.architecture(vggnet.describe(Architecture("grey", layers, 28, in_channels=1)))
    assert {"input, 1", f"wide, 3{TIMES}3 dilated by 2, 8"} <= {text.get_text() for text in figure.axes[0].texts}
    assert figure.legends[0].get_texts()[-1].get_text() == "global max pool"


def test_every_kind_of_layer_is_in_the_legend_or_hidden():
    assert KEYS_BY_KIND.keys() == {name for name, kind in KINDS.items() if kind not in HIDDEN_LAYERS}
