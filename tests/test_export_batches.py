"""A user's network is exported for every batch size, with or without a mask, or else refused."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import train
from torch import nn

import drl
from drl import nets


class Recurrent(nets.Encoder):
    def __init__(self, spaces):
        super().__init__()
        self.features, self.lstm, self.norm = 8, nn.LSTM(2, 8, batch_first=True), nn.BatchNorm1d(8)

    def forward(self, observations):
        return self.norm(self.lstm(observations.view(observations.shape[0], 2, 2))[0][:, -1])


def test_a_network_that_reads_the_batch_size_works_without_a_mask():
    run = train(network=Recurrent, steps=120)
    policy, session = drl.load(run), onnxruntime.InferenceSession(drl.export(run, "policy.onnx"))
    for size in (1, 7):
        observations = np.random.default_rng(0).normal(size=(size, 4)).astype(np.float32)
        (computed,) = session.run(["q_values"], {"observation": observations})
        np.testing.assert_allclose(computed, list(map(policy.q_values, observations)), rtol=1e-4, atol=1e-5)


def test_an_export_that_is_wrong_at_another_batch_size_is_refused():
    class Remembering(nets.Flatten):
        """Keeps the size of the last batch that was not being traced."""

        def __init__(self, spaces):
            super().__init__(spaces.shape)

        def forward(self, observations):
            if isinstance(size := observations.shape[0], int):
                self.size = size
            return observations * self.size

    with pytest.raises(drl.UserError, match="cannot be exported for any batch size"):
        drl.export(train(network=Remembering, steps=1), "policy.onnx")
    assert not Path("policy.onnx").exists()
