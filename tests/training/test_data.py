"""The split, the statistics, the augmentation and the batches, each against its definition."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from scipy import stats
from support import write_noise
from torchvision.transforms import InterpolationMode, functional

import vggnet
from vggnet import images
from vggnet.images.boxes import Frame
from vggnet.training.context import RunContext
from vggnet.training.data import reader
from vggnet.training.data.augment import Augmentation, RandomCrop, augmented_crop, crop_pixels
from vggnet.training.data.batches import BatchLoader, balanced_order
from vggnet.training.data.dataset import TrainingData
from vggnet.training.data.statistics import measure_dataset
from vggnet.training.distributed import ProcessGroup
from vggnet.training.recipes import RECIPES
from vggnet.training.settings import TrainingStage
from vggnet.utils.progress import no_progress
from vggnet.weights import Task

PAPER = RECIPES["paper"]
ALONE = ProcessGroup(torch.device("cpu"))
COVARIANCE = np.array([[0.08, 0.06, 0.05], [0.06, 0.07, 0.06], [0.05, 0.06, 0.09]])


def test_jittered_scales_are_uniform_and_crops_reach_every_place():
    augmentation = Augmentation(PAPER, 224, PAPER.stages[2].scales, COVARIANCE)
    crops = augmentation.draw_crops(np.random.default_rng(0), np.zeros(50_000, bool))
    scales, counts = np.unique([crop.scale for crop in crops], return_counts=True)
    assert scales.tolist() == list(range(256, 513))
    assert stats.chisquare(counts).pvalue > 0.01
    frames = [augmentation.frame(crop, (230, 227)) for crop in crops]
    corners, counts = np.unique([(frame.top, frame.left) for frame in frames], axis=0, return_counts=True)
    assert corners.tolist() == [[top, left] for top in range(4) for left in range(7)]
    assert stats.chisquare(counts).pvalue > 0.01


def test_the_colour_shifts_covariance():
    shifts = Augmentation(PAPER, 224, [256], COVARIANCE).draw_colour_shifts(np.random.default_rng(0), 200_000)
    expected = 0.1**2 * COVARIANCE @ COVARIANCE
    whitened = shifts @ np.linalg.inv(np.linalg.cholesky(expected)).T  # so that the faint components count too
    np.testing.assert_allclose(whitened.T @ whitened / len(shifts), np.eye(3), atol=0.01)


def test_a_padded_crop_is_a_window_on_the_reflected_image():
    generator, augmentation = np.random.default_rng(0), Augmentation(replace(PAPER, padding=3), 8, [8], COVARIANCE)
    pixels = generator.integers(256, size=(8, 11, 3), dtype=np.uint8)
    padded = np.pad(pixels, [(3, 3), (3, 3), (0, 0)], "reflect")
    for crop in augmentation.draw_crops(generator, generator.random(300) < 0.5):
        frame = augmentation.frame(crop, (11, 8))
        top, left = frame.top + 3, frame.left + 3
        window = padded[top : top + 8, left : left + 8]
        np.testing.assert_array_equal(crop_pixels(pixels, frame), window[:, ::-1] if crop.mirrored else window)


def test_rotation_contrast_and_vertical_flips_equal_torchvisions():
    pixels = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
    padded = Image.fromarray(np.pad(pixels, [(10, 10), (10, 10), (0, 0)], "reflect"))
    for angle, contrast, upside_down in [(45, 1, False), (0, 0.6, True), (-170, 1.3, True)]:
        expected = functional.center_crop(functional.rotate(padded, angle, InterpolationMode.BILINEAR), 16)
        expected = functional.adjust_contrast(expected, contrast)
        crop = RandomCrop(20, 0.5, 0.5, False, upside_down, angle, contrast)
        actual = augmented_crop(pixels, Frame((20, 20), 2, 2, 16, 16), crop)
        np.testing.assert_allclose(
            actual, np.array(functional.vflip(expected) if upside_down else expected, int), atol=2
        )


def test_those_three_are_drawn_within_their_settings_and_change_no_other_draw():
    def draw(recipe):
        return Augmentation(recipe, 8, [8, 12], COVARIANCE).draw_crops(np.random.default_rng(0), np.zeros(999, bool))

    plain, varied = draw(PAPER), draw(replace(PAPER, rotation=30, contrast=0.2, vertical_flip=True))
    assert plain == [RandomCrop(*crop[:4]) for crop in varied]
    flips, angles, contrasts = np.array([crop[4:] for crop in varied]).T
    assert stats.binomtest(int(flips.sum()), 999).pvalue > 0.01
    assert min(stats.kstest(values, "uniform").pvalue for values in (angles / 60 + 0.5, contrasts / 0.4 - 2)) > 0.01


def test_a_balanced_epoch_draws_each_class_equally_and_its_images_evenly():
    classes = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [100, 13, 7]))
    order = balanced_order((0, 1), classes, epoch=3)
    assert np.bincount(classes[order]).tolist() == [40, 40, 40]
    assert all(np.ptp(np.bincount(order, minlength=120)[classes == label]) == 1 for label in range(3))


def context_for(folder, recipe, sizes):
    for i, size in enumerate(sizes):
        write_noise(folder / "ab"[i % 2] / f"{i}.png", i, (40 + 20 * i, 100, 200 - 10 * i), size)
    data, image_reader = TrainingData.find(folder, None, PAPER), reader.ImageReader(2)
    measured = measure_dataset(data, image_reader, ALONE, no_progress)
    return RunContext(recipe, data, measured, image_reader, ALONE, use_engine=False, task=Task())


def test_the_statistics_measure_the_training_pixels(tmp_path):
    context = context_for(tmp_path, PAPER, [(32, 40), (48, 33), (60, 60)])
    pixels = np.vstack([np.reshape(images.read(path), (-1, 3)) for path, _ in context.data.train]) / 255
    np.testing.assert_allclose(context.stats.mean, pixels.mean(0))
    np.testing.assert_allclose(context.stats.covariance, np.cov(pixels.T, bias=True), atol=1e-12)
    assert context.stats.usual_side == 33


def test_two_epochs_show_each_image_both_ways_round(tmp_path):
    recipe = replace(PAPER, batch=4, micro_batch=3, colour_shift=0, stages=(TrainingStage((32,)),))
    context = context_for(tmp_path, recipe, [(32, 32)] * 4 + [(128, 128)] * 4)
    batches = BatchLoader(context, 1, vggnet.create("A", size=32, width=1 / 16).architecture)
    parts = [part for step in range(4) for part in batches.training_batch(step)]
    seen = [
        (x.tobytes(), int(y.argmax())) for part in parts for x, y in zip(part.pixels.numpy(), part.targets, strict=True)
    ]
    originals = [(np.asarray(images.read(path, 32)), "ab".index(label)) for path, label in context.data.train]
    assert sorted(seen) == sorted((x[:, ::way].tobytes(), y) for x, y in originals for way in (1, -1))
    assert context.reader.cached_bytes == 8 * 32 * 32 * 3


def test_cutmix_shares_targets_by_area_however_the_batch_is_split(tmp_path):
    for i in range(7):
        (tmp_path / str(i)).mkdir()
        Image.new("RGB", (32, 32), (i, 0, 0)).save(tmp_path / f"{i}/plain.png")
    context = context_for(tmp_path, replace(PAPER, batch=7, cutmix=True, stages=(TrainingStage((32,)),)), [])
    architecture = vggnet.create("A", size=32, width=1 / 16).architecture
    (whole,) = BatchLoader(context, 1, architecture).training_batch(0)
    areas = torch.stack([(whole.pixels[..., 0] == i).float().mean((1, 2)) for i in range(7)], 1)
    torch.testing.assert_close(whole.targets, areas)
    assert 7 < areas.count_nonzero() <= 13
    groups = [ProcessGroup(ALONE.device, rank, 2) for rank in range(2)]
    halves = [
        part
        for group in groups
        for part in BatchLoader(replace(context, group=group), 1, architecture).training_batch(0)
    ]
    assert torch.cat([half.pixels for half in halves]).equal(whole.pixels)


def test_memory_for_images_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_CACHE_BYTES", 10_000)
    assert context_for(tmp_path / "large", PAPER, [(100, 100)] * 4).reader.cached_bytes == 0
    assert context_for(tmp_path / "small", PAPER, [(32, 32)] * 8).reader.cached_bytes == 3 * 32 * 32 * 3


def test_the_split_is_seeded_and_takes_from_each_class(tmp_path):
    for label, count in {"many": 30, "pair": 2, "single": 1}.items():
        for i in range(count):
            write_noise(tmp_path / "train" / label / f"{i}.png", size=(2, 2))
    write_noise(tmp_path / "test/many/never.png")
    found = TrainingData.find(tmp_path, None, PAPER)
    first, again, other = (found.with_validation(replace(PAPER, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert [label for _, label in first.val] == ["many"] * 3 + ["pair"]
    assert sorted(path for path, _ in first.train + first.val) == sorted(tmp_path.glob("train/*/*"))
