from itertools import product

import pytest
import torch
from torch.nn.functional import pad

from gen_stiefel.experiments.batches import Batches
from gen_stiefel.experiments.data import Dataset, Split
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.settings import Settings
from gen_stiefel.experiments.world import World


def numbered(count, side=8):
    """Random images, each labelled with its own number."""
    generator = torch.Generator().manual_seed(count)
    images = torch.randint(256, (count, side, side, 3), dtype=torch.uint8, generator=generator)
    return Split(images, torch.arange(count))


def batches(train, held_out=None, rank=0, size=1, **settings):
    data = Dataset(train, held_out or train, [])
    return Batches(data, Settings(**settings), World(torch.device("cpu"), rank, size))


@pytest.mark.parametrize(("augment", "flips"), [("crop", [False]), ("crop-flip", [False, True])])
def test_augmentation_is_every_crop_of_the_reflect_padded_image_and_nothing_else(augment, flips):
    split = numbered(1, side=32)
    padded = pad(split.images.permute(0, 3, 1, 2), (4, 4, 4, 4), mode="reflect")[0]
    expected = set()
    for top, left, flip in product(range(9), range(9), flips):
        crop = padded[:, top : top + 32, left : left + 32]
        expected.add((crop.flip(2) if flip else crop).numpy().tobytes())
    copies = split[torch.zeros(2560, dtype=torch.int64)]
    epoch = batches(copies, augment=augment, standardize=False).training(seed=0)
    seen = {(255 * image).round().byte().numpy().tobytes() for x, _ in epoch for image in x}
    assert seen == expected


def test_an_epoch_shows_each_image_once_standardised_and_with_its_label():
    split = numbered(24)
    epoch = batches(split, augment="none", batch_size=8).training(0)
    images, labels = map(torch.cat, zip(*epoch, strict=True))
    floats = split.images.permute(0, 3, 1, 2).float()
    deviation, mean = torch.std_mean(floats, (0, 2, 3), correction=0, keepdim=True)
    assert sorted(labels.tolist()) == list(range(24)) != labels.tolist()
    torch.testing.assert_close(images, ((floats - mean) / deviation)[labels])


def test_a_blank_channel_does_not_divide_by_zero():
    split = numbered(4)
    split.images[..., 1] = 7
    images, _ = next(batches(split, augment="none").evaluation())
    assert images[:, 1].abs().max() < 1e-6


@pytest.mark.parametrize("held_out", [2, 23])
def test_processes_share_each_batch_and_count_each_held_out_image_once(held_out):
    options = {"batch_size": 6, "augment": "crop-flip"}
    whole = batches(numbered(20), **options)
    parts = [batches(numbered(20), numbered(held_out), rank, 3, **options) for rank in range(3)]
    for (images, _), *shares in zip(*(each.training(5) for each in (whole, *parts)), strict=True):
        assert torch.stack([share for share, _ in shares], dim=1).flatten(0, 1).equal(images)
    seen = [int(label) for part in parts for _, labels in part.evaluation() for label in labels]
    assert sorted(seen) == list(range(held_out))


def test_a_batch_that_cannot_be_shared_equally_is_refused():
    with pytest.raises(ExperimentError, match="3 processes cannot share a batch of 8"):
        batches(numbered(20), size=3, batch_size=8)


def test_validation_replaces_the_test_set_and_never_meets_the_training_subset():
    identities = torch.arange(100, dtype=torch.uint8).view(100, 1, 1, 1)
    everything = Split(identities, torch.arange(100) % 5)
    data = Dataset(everything, numbered(3), [])
    few, many = data.select(10, 20), data.select(None, 20)
    assert few.held_out_name == "validation"
    assert few.held_out.images.equal(many.held_out.images)
    assert few.held_out.labels.bincount().tolist() == [4] * 5
    assert few.train.labels.bincount().tolist() == [2] * 5
    for selected, distinct in ((few, 30), (many, 100)):
        assert (
            len(torch.cat([selected.train.images, selected.held_out.images]).unique()) == distinct
        )
    with pytest.raises(ExperimentError, match="has 100 images: too few"):
        data.select(90, 20)
