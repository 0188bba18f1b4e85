import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as TF

from ensemblab.data.feed import Feed, batch_sizes
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import Split
from ensemblab.data.transforms import Transform

CPU = torch.device("cpu")


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    shape=st.tuples(st.integers(8, 14), st.integers(8, 14), st.sampled_from([1, 3])),
    resize=st.none() | st.integers(8, 20),
    crop=st.none() | st.integers(4, 8),
    pad=st.integers(0, 4),
    flip=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_batched_augmentation_equals_torchvision_image_by_image(shape, resize, crop, pad, flip, seed):
    mean, std = [0.4, 0.5, 0.6][: shape[2]], [0.2, 0.3, 0.25][: shape[2]]
    preprocessing = Preprocessing(shape=shape, resize=resize, crop=crop, mean=mean, std=std)
    transform, generator = Transform(preprocessing, pad, flip), torch.Generator().manual_seed(seed)
    images = torch.randint(256, (5, *shape), dtype=torch.uint8, generator=generator)
    draws = transform.draw(5, generator)
    for image, actual, top, left, mirrored in zip(images, transform(images, draws), *draws, strict=True):
        picture = image.permute(2, 0, 1) / 255
        picture = TF.resize(picture, [resize, resize]) if resize else picture
        picture = TF.crop(TF.pad(picture, [pad]), int(top), int(left), *preprocessing.size)
        expected = TF.normalize(TF.horizontal_flip(picture) if mirrored else picture, mean, std)
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_draws_cover_every_offset_and_mirror_half():
    preprocessing = Preprocessing(shape=(32, 32, 1), mean=[0], std=[1])
    draws = Transform(preprocessing, pad=4, flip=True).draw(5000, torch.Generator().manual_seed(0))
    assert len(set(zip(draws.top.tolist(), draws.left.tolist(), strict=True))) == 81
    assert (draws.top.max(), draws.left.max()) == (8, 8)
    assert float(draws.flip.float().mean()) == pytest.approx(0.5, abs=0.03)
    assert not Transform(preprocessing, pad=4).draw(100, torch.Generator()).flip.any()


def test_evaluation_takes_the_central_crop_and_repeats_grey_for_a_colour_network():
    images = torch.randint(256, (2, 12, 12, 1), dtype=torch.uint8)
    transform = Transform(Preprocessing(shape=(12, 12, 1), crop=8, mean=[0] * 3, std=[1] * 3), pad=4, flip=True)
    torch.testing.assert_close(
        transform(images), TF.center_crop(images.permute(0, 3, 1, 2), [8]).repeat(1, 3, 1, 1) / 255
    )


@pytest.mark.parametrize(("count", "sizes"), [(8, [4, 4]), (9, [4, 5]), (10, [4, 4, 2]), (3, [3]), (5, [5])])
def test_no_batch_has_one_image_and_no_image_is_dropped(count, sizes):
    assert batch_sizes(count, 4) == sizes


@pytest.mark.parametrize("count", [3, 50])
def test_streaming_gives_the_resident_batches_with_each_image_once_beside_its_label(count):
    split = Split(np.arange(count, dtype=np.uint8).repeat(64).reshape(count, 8, 8, 1), np.arange(count))
    transform = Transform(Preprocessing(shape=(8, 8, 1), mean=[0], std=[1 / 255]), pad=2, flip=True)
    feeds = [Feed(split, transform, 8, CPU, room) for room in (10**9, 0)]
    assert [feed.resident for feed in feeds] == [True, False]
    resident, streamed = (list(feed.shuffled(torch.Generator().manual_seed(0))) for feed in feeds)
    torch.testing.assert_close(streamed, resident, atol=0, rtol=0)
    images, labels = map(torch.cat, zip(*streamed, strict=True))
    assert sorted(labels.tolist()) == list(range(count))
    assert images[:, 0, 4, 4].round().tolist() == labels.tolist()
