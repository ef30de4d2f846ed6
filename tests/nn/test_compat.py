"""Each of PyTorch's private names that we use still does what we take it to do."""

import re
import sys

import pytest
import torch
from support import ROOT
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from vggnet.nn import compat


def test_functorch_transforms_are_seen():
    seen = []
    torch.vmap(lambda x: seen.append(compat.in_functorch_transform()) or x)(torch.ones(1))
    assert (seen, compat.in_functorch_transform()) == ([True], False)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_of_every_kind_are_seen(kind):
    module = nn.ReLU()
    with getattr(module, f"register_{kind}_hook")(print):
        assert (compat.has_own_hooks(module), compat.has_global_hooks()) == (True, False)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert (compat.has_own_hooks(module), compat.has_global_hooks()) == (False, True)
    assert not compat.has_global_hooks()


def test_the_innermost_function_mode_is_known():
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        assert (compat.is_innermost(outer), compat.is_innermost(inner)) == (False, True)


def test_a_child_that_is_used_twice_has_two_slots():
    relu = nn.ReLU()
    assert compat.child_slots(nn.Sequential(relu, relu)) == {"0": relu, "1": relu}


@pytest.mark.skipif(sys.platform != "linux", reason="only there is PyTorch built on GNU's OpenMP")
def test_openmp_is_found():
    assert compat.openmp_parallel() is not None


def test_a_move_of_the_parent_is_followed():
    class Follower(compat.FollowsMoves):
        def moved(self):
            moves.append((self.placement.device.type, self.placement.dtype))

    moves = []
    nn.Sequential(Follower()).double().to("meta")
    assert moves == [("cpu", torch.float64), ("meta", torch.float64)]


class Doubling(nn.Sequential):
    def forward(self, x):
        return 2 * x


def test_a_module_can_change_its_class_or_share_its_state():
    module = nn.Sequential(nn.ReLU())
    twin = compat.sharing_state(Doubling, module)
    module.append(nn.Identity()).eval()
    assert (twin(torch.ones(())), len(twin), twin.training) == (2, 2, False)
    compat.set_class(module, Doubling)
    assert module(torch.ones(())) == 2


def test_copies_leave_the_original_alone():
    conv, relu = nn.Conv2d(3, 4, 5), nn.ReLU()
    net = nn.Sequential(conv, nn.Sequential(conv))
    assert list(compat.with_children(net, {"0": relu})) == [relu]
    replaced = compat.copy_replacing(net, {conv: relu})
    assert replaced[0] is replaced[1][0] is relu
    bare = compat.without_tensors(nn.Conv2d, conv)
    assert (bare.kernel_size, bare.state_dict()) == ((5, 5), {})
    assert net[0] is net[1][0] is conv and len(conv.state_dict()) == 2


def test_no_other_file_uses_pytorchs_private_names():
    private = re.compile(r'(?<!")\btorch(\.\w+)*\._[A-Za-z]|(?<!self)\._(modules|apply|parameters|\w*_hooks?)\b')
    files = [path.name for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert files == ["compat.py"]


def test_a_call_is_plain_only_if_nothing_watches_it():
    x = torch.ones(1)
    assert compat.is_plain_call(x) and not compat.is_plain_call(torch.nn.Parameter(x))
    for watcher in (FlopCounterMode(display=False), torch.profiler.profile()):
        with watcher:
            assert not compat.is_plain_call(x)


def test_function_modes_can_be_shut_out():
    with torch.device("meta"):  # which is one
        with compat.without_function_modes():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta
