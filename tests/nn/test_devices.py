"""Choosing a device, on machines that PyTorch is made to believe in."""

from types import SimpleNamespace

import pytest
import torch
from support import CAT

import vggnet
from vggnet.nn import devices
from vggnet.training import distributed


@pytest.fixture
def machine(monkeypatch):
    """Gives this machine some accelerators of a kind. Their kernels fail with the message `error`, if there is one."""

    def equip(kind, count=1, error=None):
        def ones(*_, **__):
            if error:
                raise RuntimeError(error)
            return torch.zeros(1)

        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: kind and torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: count - 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla P100")
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(devices, "_has_kernels", devices._has_kernels.__wrapped__)

    return equip


@pytest.mark.parametrize(("kind", "count"), [("cuda", 2), ("mps", 1), ("xpu", 1)])
def test_any_accelerator_is_found(machine, kind, count):
    machine(kind, count)
    assert {str(devices.find_device(name)) for name in ("auto", kind.upper())} == {f"{kind}:{count - 1}"}
    assert devices.find_device(f"{kind}:0") == torch.device(kind, 0)
    with pytest.raises(vggnet.VGGError, match=f"no device 'tpu' here: choose from cpu, {kind}:0, .*auto"):
        devices.find_device("tpu")


def test_auto_is_the_cpu_engine_without_an_accelerator(machine, small_model):
    machine(None, 0)
    auto, plain = (vggnet.Classifier(small_model, device=device) for device in ("auto", None))
    assert type(auto.members[0].backend) is type(plain.members[0].backend)
    assert auto(CAT) == plain(CAT)


def test_a_card_without_kernels_gets_one_line(machine):
    machine("cuda", error="CUDA error: no kernel image is available for execution on the device\nand more lines")
    with pytest.raises(vggnet.VGGError, match=r"^PyTorch \S+ has no kernels for the Tesla P100: .*cpu$"):
        devices.find_device("cuda")
    with pytest.warns(UserWarning, match="no kernels for the Tesla P100, so the CPU is used"):
        assert devices.find_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("device", "major", "expected"),
    [("cuda", 7, None), ("cuda", 8, torch.bfloat16), ("cpu", 0, None), ("mps", 0, None)],
)
def test_bfloat16_only_where_the_card_has_it(monkeypatch, device, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    assert devices.autocast_dtype(torch.device(device)) == expected


@pytest.mark.parametrize("name", ["auto", "xpu"])
def test_each_of_torchruns_processes_takes_its_own_card(machine, monkeypatch, name):
    machine("xpu", 4)
    made_current = []
    monkeypatch.setattr(torch.accelerator, "set_device_index", made_current.append)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with distributed.join_process_group(name) as group:
        assert [group.device] == made_current == [torch.device("xpu:2")]
