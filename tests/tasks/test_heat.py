"""The quick gradient behind `evidence` heat maps, for heads that pool."""

import pytest
import torch
from support import random_net, relative_error

from vggnet.architecture import Architecture, BatchNorm, Conv, Dropout, FullyConnected, GlobalMaxPool, GlobalPool, ReLU
from vggnet.tasks.locate.heat import Evidence


@pytest.mark.parametrize("pool", [GlobalPool("pool"), GlobalMaxPool("pool")])
@pytest.mark.parametrize("before", [(), (FullyConnected("local", channels=12), ReLU("active"), Dropout("drop"))])
def test_the_summed_gradient_through_a_global_pool_is_autograds(pool, before):
    trunk = Conv("conv", channels=6, dilation=2), ReLU("features")
    hidden = BatchNorm("norm"), FullyConnected("hidden", channels=16, bias=False), ReLU("relu")
    net = random_net(Architecture("pooled", (*trunk, *before, pool, *hidden, FullyConnected("fc", channels=3)), 9))
    evidence = Evidence(net.to_model())
    maps = net.activations(torch.rand(1, 3, 9, 12, requires_grad=True), [*evidence.layers, "fc"])
    exact = torch.autograd.grad(maps["fc"][0, 2].sum(), maps["features"])[0].sum((2, 3))
    views = [(None, {name: value[0].detach().numpy() for name, value in maps.items()})]
    assert exact.any() and relative_error(evidence._summed_gradients(views, [2]), exact) < 1e-5
