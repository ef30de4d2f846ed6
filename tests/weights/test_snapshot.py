"""A snapshot's tensors are exact and never change, whoever shares their memory."""

import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

from vggnet.architecture import Architecture, BatchNorm, Conv
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.weights import Convention, Model, snapshot
from vggnet.weights.snapshot import Snapshot

KEY = "conv2.weight"


@pytest.fixture
def model(monkeypatch):
    """Its conv2 has 300 filters, in three blocks."""
    monkeypatch.setattr(snapshot, "BLOCK_VALUES", 1000)
    architecture = Architecture("two", (Conv("conv1", channels=256), BatchNorm("bn1"), Conv("conv2", channels=300)), 8)
    rng = np.random.default_rng(0)
    tensors = {
        key: rng.random(shape, np.float32) if shape else np.array(7)
        for key, shape in architecture.tensor_shapes.items()
    }
    return Model(architecture, tensors, Convention(), ())


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], strict=True)


@pytest.mark.parametrize("copies", [True, False])
def test_a_read_is_a_copy(model, copies):
    expected, tensors = copy.deepcopy(model.tensors), model.snapshot(copy=copies).tensors
    for tensor in tensors.values():
        tensor[...] = 0
    assert_same(tensors, expected)
    assert (len(tensors), KEY in tensors, "conv3.weight" in tensors) == (len(expected), True, False)


def test_later_edits_are_unseen(model):
    expected, tensors = copy.deepcopy(model.tensors), model.snapshot().tensors
    for tensor in model.tensors.values():
        tensor[...] = 0
    assert_same(tensors, expected)


def test_filters_are_copied_at_most_once(model):
    first = model.snapshot(copy=False)
    assert np.shares_memory(first.tensors.block(KEY, 2), model.tensors[KEY])
    assert first.snapshot().tensors is first.tensors


def test_the_last_block_holds_the_remaining_filters(model):
    tensors = model.snapshot().tensors
    assert tensors.block_rows(KEY) == [slice(0, 128), slice(128, 256), slice(256, 300)]
    for rows, block in zip(tensors.block_rows(KEY), tensors.blocks(KEY), strict=True):
        np.testing.assert_array_equal(block, model.tensors[KEY][rows], strict=True)


def test_fc6_is_split_into_whole_panels():
    tensors = Snapshot({"fc6.weight": np.broadcast_to(np.float32(0), (1000, 512, 7, 7))}, copy=False)
    assert tensors.block_rows("fc6.weight") == [slice(0, 384), slice(384, 768), slice(768, 1000)]


def test_a_shared_block_is_read_without_its_padding(model):
    tensors = model.snapshot().tensors
    padded = np.zeros((48, 256, 3, 3), np.float32)
    padded[:44] = tensors.block(KEY, 2)
    packed = np.moveaxis(padded.reshape(3, 16, 256, 3, 3), 1, -1).copy()
    tensors.share(KEY, 2, np.moveaxis(packed, -1, 1))
    assert_same(tensors, model.tensors)
    packed[...] = 0  # which only a test may do
    assert not tensors[KEY][256:].any()


def used_engine(model):
    """Return an engine that has packed the weights of the layer under test."""
    engine = CpuEngine(model)
    engine.activations(np.ones((1, 3, 1, 1), np.float32), [KEY.removesuffix(".weight")], threads=1)
    return engine


@pytest.mark.parametrize("duplicate", [lambda model: pickle.loads(pickle.dumps(model)), copy.deepcopy])
def test_a_pickle_holds_the_exact_tensors_once(model, duplicate):
    frozen = model.snapshot()
    used_engine(frozen)
    assert isinstance(duplicate(frozen).tensors, Snapshot)
    assert_same(duplicate(frozen).tensors, model.tensors)
    assert len(pickle.dumps(frozen)) < 1.01 * sum(tensor.nbytes for tensor in model.tensors.values())


def test_the_cpu_engine_frees_the_unpacked_blocks_and_keeps_the_weights_exact(model):
    used_engine(model.snapshot())  # so that what a first use allocates is not counted
    tracemalloc.start()
    try:
        frozen = model.snapshot()
        blocks = [weakref.ref(block.base) for block in frozen.tensors.blocks(KEY)]
        assert all(block() is not None for block in blocks)
        engine = used_engine(frozen)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(block() is None for block in blocks)
    assert held < 1.3 * model.tensors[KEY].nbytes
    del engine
    assert_same(frozen.tensors, model.tensors)
