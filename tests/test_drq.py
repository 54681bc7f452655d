"""DrQ's augmentation, against padding and cropping done naively."""

import numpy as np
import pytest
import torch
from support import assert_same_state, train

import drl
from drl.algorithms.drq import augment


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_augmenting_is_padding_cropping_and_scaling(dtype):
    rng = np.random.default_rng(0)
    images, corners = rng.integers(256, size=(20, 2, 9, 7)).astype(dtype), rng.integers(9, size=(20, 2))
    gains = rng.uniform(0.9, 1.1, 20).astype(np.float32)
    actual = augment(*map(torch.from_numpy, (images, corners, gains)), 4).numpy()
    assert actual.dtype == dtype
    for image, (down, across), gain, result in zip(images, corners, gains, actual, strict=True):
        expected = np.pad(image, [(0, 0), (4, 4), (4, 4)], "edge")[:, down : down + 9, across : across + 7] * gain
        if dtype == np.uint8:
            assert np.abs(result - expected.clip(0, 255)).max() <= 0.5001
        else:
            assert result == pytest.approx(expected)


def test_drq_resumes_exactly_and_its_shifts_matter():
    settings = {"dqn.warmup_steps": 30, "dqn.target_sync_steps": 1, "eval.episodes": 1, "max_episode_steps": 20}
    for out, steps, pixels in [("whole", 50, 4), ("split", 40, 4), ("still", 50, 0)]:
        train("BreakoutNoFrameskip-v4", "drq", settings | {"drq.shift_pixels": pixels}, out=out, steps=steps)
    drl.resume("split", steps=50, quiet=True)
    assert_same_state("whole", "split")
    assert not torch.equal(*(drl.load(run).network.head.weight for run in ("whole", "still")))
