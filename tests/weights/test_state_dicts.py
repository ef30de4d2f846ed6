"""State dicts, against torchvision and timm."""

import argparse
import functools
import hashlib

import numpy as np
import pytest
import timm
import torch
from other_tools import (
    NARROW,
    X,
    caffe_pixels,
    check,
    narrow_vgg,
    refused,
    save_as,
)
from safetensors.torch import save_file
from support import MEAN, STD, relative_error, roughen
from timm.models.byobnet import ByoBlockCfg, ByobNet, ByoModelCfg
from timm.utils import reparameterize_model
from torch import nn
from torchvision.transforms.functional import normalize

import vggnet
from vggnet import VGGError
from vggnet.weights import conventions


@pytest.fixture(scope="module")
def folder(tmp_path_factory, theirs):
    folder = tmp_path_factory.mktemp("formats")
    save_as(theirs, folder, "plain.pth")
    return folder


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "weights.pth")
        return tmp_path / "weights.pth"

    return save


def renamed(state, *pairs):
    return {functools.reduce(lambda key, pair: key.replace(*pair), pairs, key): value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {key: tensor.double() for key, tensor in state.items()},
        lambda state: {"state_dict": {f"module.{key}": state[key] for key in state}, "args": argparse.Namespace(lr=1)},
        lambda state: {"net": renamed(state, ("features", "features.module")), "epoch": 3},
        lambda state: {"model": {f"model._orig_mod.{key}": state[key] for key in state}, "ema": {"a": torch.ones(1)}},
        lambda state: {key: tensor for key, tensor in state.items() if "num_batches" not in key},
    ],
)
def test_torchvisions_state_dicts(saved, wrap):
    theirs = roughen(narrow_vgg(batch_norm=True))
    net = check(saved(wrap(theirs.state_dict())), theirs(normalize(X, MEAN, STD)), convention="torchvision")
    assert net.architecture.name == "vgg16_bn"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_safetensors_of_any_precision(tmp_path, dtype):
    theirs = roughen(narrow_vgg()).to(dtype)
    save_file(theirs.state_dict(), tmp_path / "theirs")
    check(tmp_path / "theirs", theirs.float()(normalize(X, MEAN, STD)), convention="torchvision")


def test_a_trunk_alone(saved, theirs):
    x = normalize(X, MEAN, STD)
    for part in (theirs.features, theirs.features[:23], nn.ModuleDict({"features": theirs.features})):
        check(
            saved(part.state_dict()),
            theirs.features[: len(part) if len(part) > 1 else None](x),
            convention="torchvision",
        )


@pytest.mark.parametrize(
    ("pooled", "head"),
    [
        (7, lambda: nn.Linear(784, 3)),
        (1, lambda: nn.Linear(16, 3)),
        (1, lambda: nn.Sequential(nn.Dropout(), nn.Linear(16, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 3))),
        (
            7,
            lambda: nn.Sequential(
                *narrow_vgg().classifier[:6], nn.Sequential(nn.Linear(24, 9), nn.ReLU(), nn.Linear(9, 3))
            ),
        ),
    ],
)
def test_fine_tuned_heads(saved, pooled, head):
    theirs = narrow_vgg()
    theirs.avgpool, theirs.classifier = nn.AdaptiveAvgPool2d(pooled), head()
    check(saved(roughen(theirs).state_dict()), theirs(normalize(X, MEAN, STD)), convention="torchvision")


def test_timms_keys_and_jcjohnsons_tell_the_convention(saved, theirs, monkeypatch):
    timms = roughen(timm.models.vgg.VGG(NARROW, num_classes=7, mlp_ratio=24 / 4096))
    jcjohnsons = renamed(theirs.state_dict(), ("classifier.0", "classifier.1"), ("classifier.3", "classifier.4"))
    refused(saved(jcjohnsons), "--convention")
    check(saved(timms.state_dict()), timms(normalize(X, MEAN, STD)))
    monkeypatch.setattr(conventions, "PUBLISHED_HEAD", [24, 24, 7])
    assert check(saved(jcjohnsons), theirs(caffe_pixels(X))).pool1.ceil_mode


def test_a_checkpoint_opens_with_its_bystanders_and_can_then_be_overwritten(tmp_path, theirs):
    path, others = tmp_path / "best.pth", {"best": np.mean([1.0]), "losses": np.ones(3), "data": tmp_path}
    torch.save({"model": theirs.state_dict(), **others}, path)
    net = vggnet.load(path, convention="torchvision")
    torch.save(net.state_dict(), path)
    assert relative_error(net(X), theirs(normalize(X, MEAN, STD))) < 1e-5
    refused(path, "a network of ours.*vggnet.save")
    ours = vggnet.load(path, architecture=net.architecture, convention="torchvision")
    assert torch.equal(ours(X), net(X))


def test_a_single_score_is_not_passed_off_as_a_certain_class(saved):
    with pytest.raises(VGGError, match="single score"):
        vggnet.Classifier(saved(narrow_vgg(classes=1).state_dict()), convention="torchvision")


def test_torchvisions_keys_do_not_tell_so_it_is_asked_for(folder, theirs):
    refused(folder / "plain.pth", "no published model.*--convention.*caffe")
    check(folder / "plain.pth", theirs(caffe_pixels(X)), convention="Caffe")
    check(folder / "plain.pth", theirs(caffe_pixels(X).flip(1)), convention="caffe-rgb")
    check(folder / "plain.pth", theirs(X * 2 - 1), convention="0.5,0.5,0.5/0.5,0.5,0.5")
    assert vggnet.describe(folder / "plain.pth").parameters == sum(p.numel() for p in theirs.parameters())


def test_a_published_file_is_known_by_its_hash(folder, theirs, monkeypatch):
    start = hashlib.sha256((folder / "plain.pth").read_bytes()).hexdigest()[:8]
    monkeypatch.setitem(conventions.PUBLISHED, start, conventions.PUBLISHED["6c64b313"])
    check(folder / "plain.pth", theirs(normalize(X, MEAN, STD)))
    monkeypatch.setitem(conventions.PUBLISHED, start, conventions.PUBLISHED["88682ab5"])
    check(folder / "plain.pth", theirs.features(X * 255 - torch.tensor([123, 117, 104])[:, None, None]))


def without(state, start):
    return {key: tensor for key, tensor in state.items() if not key.startswith(start)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: without(state, "features.12.bias"), "features.12.bias is missing"),
        (lambda state: without(state, "classifier.6.weight"), "classifier.6.weight is missing"),
        (lambda state: without(state, "features.0."), "lacks features.0"),
        (lambda state: without(state, "features.12."), "missing between features.10 and features.14"),
        (lambda state: without(state, "features.28."), "conv5_3 of VGG-16 is missing"),
        (lambda state: without(state, "classifier.0."), "classifier.3 has shape"),
        (lambda state: without(state, "classifier.3."), "missing between classifier.0 and classifier.6"),
        (lambda state: without(state, "classifier.6."), "output layer.* classifier.3, is missing"),
        (lambda state: state | {"aux.weight": torch.ones(3)}, "no place in a VGG.*aux.weight"),
        (lambda state: state | {"features.5.bias": torch.ones(3)}, r"bias of features.5 has shape \(3,\)"),
        (lambda state: state | {"features.5.weight": torch.ones(())}, r"weight of features.5 has shape \(\)"),
        (lambda state: state | {"classifier.3.weight": torch.ones(())}, r"weight of classifier.3 has shape \(\)"),
        (lambda state: state | {"features.5.bias": torch.ones(8, dtype=torch.int8)}, "quantised"),
        (lambda state: nn.ModuleDict({"conv1": nn.Conv2d(3, 4, 7)}).state_dict(), "conv1.* no known layout"),
        (lambda state: state | {"features.0.weight": torch.ones(4, 3, 11, 11)}, "as in AlexNet"),
        (lambda _: without(narrow_vgg(batch_norm=True).state_dict(), "features.1."), "after features.0 is missing"),
        (lambda _: narrow_vgg([4, "M"] * 6).state_dict(), "more layers without tensors"),
        (
            lambda _: nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 4, 3)).state_dict(),
            "colours",
        ),
        (lambda state: {"student": state, "teacher": state}, "several state dicts.*student"),
        (lambda state: [1, 2], "holds a list"),
        (lambda state: nn.Linear(1, 1), "object torch.nn.modules.linear.Linear.*state_dict"),
    ],
)
def test_a_state_dict_is_read_strictly(saved, theirs, change, cause):
    refused(saved(change(dict(theirs.state_dict()))), cause)


OFFICIAL = [
    ("stem", "stage0"),
    *((f"stages.{stage}", f"stage{stage + 1}") for stage in range(4)),
    ("head.fc", "linear"),
]
OFFICIAL += [
    ("conv_kxk", "rbr_dense"),
    ("conv_1x1", "rbr_1x1"),
    ("identity", "rbr_identity"),
    ("reparam_conv", "rbr_reparam"),
]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("official", [False, True])
def test_repvggs_give_timms_scores(saved, official, fused):
    blocks = [
        ByoBlockCfg("rep", depth, width, gs=4 * (depth == 3)) for depth, width in [(2, 8), (3, 16), (2, 24), (1, 32)]
    ]
    theirs = roughen(ByobNet(ByoModelCfg(blocks, stem_type="rep", stem_chs=8), num_classes=5))
    theirs, x = reparameterize_model(theirs) if fused else theirs, X[..., :75, :100]
    state = renamed(theirs.state_dict(), *OFFICIAL * official)
    path = saved({"model": {f"module.{key}": state[key] for key in state}})
    net = check(path, theirs(normalize(x, MEAN, STD)), x)
    assert net.architecture.has_branches != fused
    check(saved(state), theirs(caffe_pixels(x)), x, convention="caffe")
    last = next(key for key in reversed(state) if key.endswith("bias") and "stage" in key)
    refused(saved(without(state, last)), f"{last} is missing")
    refused(saved(state | {"aux.weight": torch.ones(1)}), "no place in a RepVGG.*aux.weight")
    refused(saved(state | {"stage1.0.se.up.bias": torch.ones(1)}), "squeeze-and-excitation")
