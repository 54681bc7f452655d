"""Networks and losses that users write. docs/extending.md has the examples, which run as a test too."""

import json
import sys
from pathlib import Path

import pytest
from support import command, train
from torch import nn

import drl
from drl.nets import Encoder

MODULE = """
from pathlib import Path
from torch import nn
from drl.nets import Encoder

Path("imported").touch()

class Tiny(Encoder):
    def __init__(self, spaces):
        super().__init__()
        self.features, self.layer = 5, nn.Linear(spaces.shape[0], 5)

    def forward(self, observations):
        return self.layer(observations).tanh()

def absolute(prediction, target):
    return (prediction - target).abs()
"""


def test_parts_named_in_a_file_run_only_when_asked(tmp_path, monkeypatch):
    Path("own_parts.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    run = train(network="own_parts:Tiny", set={"dqn.loss": "own_parts:absolute"}, steps=200)
    assert drl.load(run).network.encoder.features == 5
    del sys.modules["own_parts"]
    Path("imported").unlink()

    for line in (["eval", "run"], ["resume", "run", "--steps", "300"]):
        refused = command(*line)
        assert (refused.returncode, "--import own_parts" in refused.stderr) == (2, True)
    assert not Path("imported").exists()
    assert "drl eval run --import own_parts" in command("resume", "run", "--steps", 300, "--import", "own_parts").stdout
    assert json.loads(command("eval", "run", "--json", "--import", "own_parts").stdout)["mean"] > 0


def test_a_module_that_something_else_imported_is_not_thereby_allowed():
    Path("mine.toml").write_text('[dqn]\nloss = "operator:sub"')
    with pytest.raises(drl.UserError, match="--import operator"):
        train(recipe="mine.toml")


def test_a_loss_of_your_own_is_the_one_that_is_descended():
    def contrary(log_prob, old_log_prob, advantage):
        return advantage * log_prob

    assert train("drl/RobotMaze-v0", "a2c", steps=2000, out="usual").score == 80
    assert train("drl/RobotMaze-v0", "a2c", steps=2000, set={"actor_critic.loss": contrary}).score < 0


def test_parts_that_do_not_fit_are_explained():
    class Miscounted(Encoder):
        def __init__(self, spaces):
            super().__init__()
            self.features = 9

        def forward(self, observations):
            return observations

    def reduced(prediction, target):
        return (prediction - target).square().mean()

    for options, message in [
        ({"network": Miscounted}, r"must set self\.features"),
        ({"network": nn.Linear}, r"subclass of drl\.nets\.Encoder"),
        ({"network": "toy_envs:Nonesuch"}, "no class or function called"),
        ({"set": {"dqn.loss": lambda prediction, target: prediction}}, "a function with a name"),
        ({"set": {"dqn.loss": reduced}}, "one loss for each"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            train(**options)
