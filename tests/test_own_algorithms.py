"""Algorithms from outside the package get all that the built-in ones do."""

import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from onnx.reference import ReferenceEvaluator
from support import ROOT, SMALL, assert_same_state, command, curve, flags, small
from torch import nn

import drl
from drl import nets
from drl.agents import DQN, ActorCritic, ReplayAgent
from drl.algorithms import ActorCriticAlgorithm, DQNAlgorithm, ReplayAlgorithm, ReplayUpdateSettings, ScheduleSetting
from drl.algorithms.dqn import DQNSettings
from drl.config import plugins
from drl.ops.masks import epsilon_greedy
from drl.storage.folder import own_modules

EXAMPLE = ROOT / "examples" / "rnd.py"


def train(recipe, out="run", steps=400, sizes=SMALL, **settings):
    return drl.train(recipe, "CartPole-v1", out=out, steps=steps, horizon_steps=400, set=sizes, quiet=True, **settings)


def assert_resumes_exactly(algorithm, **settings):
    train(algorithm, "whole", **settings)
    train(algorithm, "split", steps=250, **settings)
    drl.resume("split", steps=400, quiet=True)
    assert_same_state("whole", "split")


def test_the_example_trains_resumes_exactly_and_exports(monkeypatch):
    assert len(EXAMPLE.read_text().splitlines()) < 120
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    assert_resumes_exactly("rnd:RND", rnd={"bonus_weight": 0.5, "learning_rate": 0.01})
    novelty = [value for _, value in curve("whole", "train/novelty")]
    assert novelty[0] > 0
    plain = train("dqn", "plain")
    observation = np.float32([0.1, 0, 0, 0])
    assert drl.load("whole").value(observation) != drl.load(plain).value(observation)

    exported = ReferenceEvaluator(str(drl.export("whole", "rnd.onnx")))
    (q_values,) = exported.run(["q_values"], {"observation": observation[None]})
    assert q_values[0] == pytest.approx(drl.load("whole").q_values(observation), abs=1e-5)


def test_the_commands_import_an_algorithm_only_when_asked():
    shutil.copy(EXAMPLE, "rnd.py")
    line = ["train", "rnd:RND", "--env", "CartPole-v1", "--steps", 200, *flags({})]
    assert "--import rnd" in command(*line).stdout
    run = Path("checkpoints/rnd-CartPole-v1-0")
    assert "already finished" in command(*line).stderr
    assert "--import rnd" in command("eval", run).stderr
    assert command("report", run, "--out", "report").returncode == 0  # it reads the settings, and runs no code

    Path("rnd.py").write_text(EXAMPLE.read_text().replace("bonus_weight: float = 1.0", "bonus_weight: float = 2.25"))
    assert "different run" in command(*line).stderr


def test_a_recipe_file_names_an_algorithm(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    Path("curious.toml").write_text('algorithm = "rnd:RND"\n[rnd]\nwidth = 8\n')
    config = train("curious.toml", imports=["rnd"], steps=1).config
    assert (config.recipe, config.rnd.width, config.dqn.n_step) == ("curious", 8, 5)
    with pytest.raises(drl.UserError, match=r"Did you mean rnd\.width"):
        train("rnd:RND", "other", rnd={"widht": 8})


class Counting(DQN):
    """A bonus from counts, in the containers that people reach for."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.counts, self.recent, self.calls, self.mean = Counter(), deque(maxlen=5), 0, None
        self.rng = np.random.default_rng(0)

    def update(self, batch, *arguments, **drawn):
        keys = [(tuple(row), row.tobytes()) for row in batch.observation.numpy().round(1)]
        self.counts.update(keys)
        self.calls += 1
        self.recent.append(self.rng.random())
        self.mean = batch.reward.mean() + (0 if self.mean is None else 0.5 * self.mean)
        bonus = torch.tensor([self.counts[key] ** -0.5 for key in keys]) + sum(self.recent) / self.calls + self.mean
        return super().update(batch._replace(reward=batch.reward + bonus), *arguments, **drawn)


class CountBased(DQNAlgorithm):
    defaults = {"dqn": {"n_step": 2}}

    def build_agent(self, spaces, device):
        return Counting(**self.agent_arguments(spaces, device))


def test_an_agents_attributes_resume_without_code_for_it():
    assert_resumes_exactly(CountBased)
    assert drl.load("whole").config.dqn.n_step == 2


class Curious(ActorCritic):
    """A bonus in NumPy's float64, through a normaliser of the kind that Stable-Baselines3 has."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.moments = RunningMeanStd()

    def prepare(self, experience):
        moves = experience.observation.diff(dim=0).norm(dim=2).numpy()
        self.moments.update(moves[experience.valid])
        bonus = moves / np.sqrt(self.moments.var)
        self.log("value", np.full(3, 7.0))
        self.log("undefined", torch.zeros(0))
        return super().prepare(experience._replace(reward=experience.reward + bonus)) | self.columns(bonus, experience)

    def columns(self, bonus, experience):
        return {"bonus": bonus[experience.valid]}

    def auxiliary_losses(self, observations, columns):
        return 1000 + 0 * columns["bonus"]


class CuriousPPO(ActorCriticAlgorithm):
    def build_agent(self, spaces, device):
        return Curious(**self.agent_arguments(spaces, device))


def test_a_rollout_agent_takes_a_bonus_from_numpy_and_logs_it_as_given(monkeypatch):
    assert_resumes_exactly(CuriousPPO, sizes=small("ppo"))
    last = {tag: curve("whole", f"train/{tag}")[-1][1] for tag in ("value", "undefined", "policy_loss")}
    assert (last["value"], np.isnan(last["undefined"]), last["policy_loss"] < 100) == (7, True, True)

    monkeypatch.setattr(Curious, "columns", lambda self, bonus, experience: {"bonus": bonus})
    with pytest.raises(drl.UserError, match=r"bonus has the shape \(7, 4\).*experience.valid"):
        train(CuriousPPO, sizes=small("ppo"))


def with_update(update):
    class Changed(DQNAlgorithm):
        def build_agent(self, spaces, device):
            return type("Agent", (DQN,), {"update": update})(**self.agent_arguments(spaces, device))

    return Changed


def test_a_replay_agents_bonus_is_converted_or_refused():
    def adding(shape):
        def update(self, batch, **drawn):
            bonus = torch.from_numpy(np.ones((len(batch.reward), *shape)))
            return DQN.update(self, batch._replace(reward=batch.reward + bonus), **drawn)

        return with_update(update)

    assert train("c51", algorithm=adding([]), steps=150).updates > 0
    with pytest.raises(drl.UserError, match="one number for each transition"):
        train(adding([1]), "column")
    with pytest.raises(drl.UserError, match=r"return super\(\).update"):
        train("rainbow", "silent", algorithm=with_update(lambda self, batch, **drawn: None))


class Wide(nets.Encoder):
    features = 4

    def __init__(self, spaces):
        super().__init__()

    def forward(self, observations):
        return observations


def test_a_classs_defaults_replace_the_recipes_however_they_are_written():
    class Settings(DQNSettings):
        n_step: int = 1

    class Declared(DQNAlgorithm):
        defaults = {"env": "CartPole-v1", "max_episode_steps": 7, "dqn.double": False, "network": Wide}
        num_envs: int = 3
        dqn: Settings
        limit: float | None = None
        weight: float | None = 1.0
        fading: ScheduleSetting = 1.0

    ramp = {"start": 1, "end": 0, "over": 9}
    config = drl.train(Declared, steps=1, out="run", quiet=True, fading=ramp).config
    assert config.schedule_ends()["fading"] == 9
    assert (config.max_episode_steps, config.num_envs, config.dqn.n_step, config.dqn.double) == (7, 3, 1, False)
    assert (config.network, drl.load("run").config.limit) == (f"{__name__}:Wide", None)
    assert drl.train(Declared, steps=1, out="run", quiet=True, fading=ramp).config == config
    with pytest.raises(drl.UserError, match="weight can be None only if that is its default"):
        drl.train(Declared, set={"weight": None})


def with_extra_layer(width):
    class Extra(DQNAlgorithm):
        def build_network(self, spaces, bfloat16=False):
            network = super().build_network(spaces, bfloat16)
            network.extra = nn.Linear(width, 1)
            return network

    return Extra


def test_a_kept_policy_opens_after_its_class_is_defined_again():
    run = train(with_extra_layer(2), steps=50, checkpoint={"keep_every_steps": 40})
    train(with_extra_layer(3), "later", steps=1)
    assert drl.load(next((run.path / "policies").iterdir())).network.extra.in_features == 2


def test_a_fresh_auxiliary_layer_does_not_restart_a_loaded_policys_exploration():
    config = train(with_extra_layer(2), init_from=train("dqn", "plain", steps=1), steps=1).config
    assert (config.dqn.epsilon.start, config.dqn.random_warmup) == (0.02, False)


def test_a_scripts_algorithm_is_found_under_the_scripts_own_name(monkeypatch):
    source = "from drl.algorithms import DQNAlgorithm\nclass Scripted(DQNAlgorithm):\n    bonus: float = 2.0\n"
    Path("my_script.py").write_text(source)
    exec(source, script := {"__name__": "__main__"})
    train(script["Scripted"], steps=1)
    monkeypatch.setattr(plugins, "given_parts", {})  # as in another process
    monkeypatch.setattr(plugins, "_parts_of_runs", {})
    monkeypatch.syspath_prepend(".")
    with pytest.raises(drl.UserError, match=r"file's name without \.py"):
        drl.load("run")
    config = drl.resume("run", steps=20, imports=["my_script"], quiet=True).config
    assert (config.bonus, own_modules(config)) == (2, ["my_script"])


class Reconstructs:
    """An auxiliary head on the encoder, for either kind of agent."""

    def auxiliary_losses(self, batch, columns=None):
        observations = batch if columns else batch.observation
        losses = (self.network.decoder(self.network.encoder(observations)) - observations - 1).square().mean(1)
        self.log("reconstruction", losses)
        return losses


@pytest.mark.parametrize(
    ("base", "agent", "recipe"), [(DQNAlgorithm, DQN, "dqn"), (ActorCriticAlgorithm, ActorCritic, "ppo")]
)
def test_an_auxiliary_loss_trains_its_head_captured_or_not(base, agent, recipe):
    class Auxiliary(base):
        capturable = True

        def build_network(self, spaces, bfloat16=False):
            network = super().build_network(spaces, bfloat16)
            network.decoder = nn.Linear(network.encoder.features, *spaces.shape)
            return network

        def build_agent(self, spaces, device):
            return type("Agent", (Reconstructs, agent), {})(**self.agent_arguments(spaces, device))

    sizes = small(recipe) | {"optimizer.learning_rate": 0.02, "log.every_steps": 50}
    captured = train(Auxiliary, "captured", sizes=sizes)
    assert_same_state(captured, train(Auxiliary, "eager", sizes=sizes | {"machine.graphs": False}))
    losses = [value for _, value in curve(captured, "train/reconstruction")]
    assert losses[-1] < 0.1  # an untrained head gives about 1


class Imitator(nets.PolicyNetwork):
    output_names = ("action", "probabilities")

    def __init__(self, encoder, num_actions):
        super().__init__()
        self.logits = nn.Sequential(encoder, nn.Linear(encoder.features, num_actions))

    def predict(self, observations, mask=None):
        probabilities = self.logits(observations).softmax(1)
        return {"action": probabilities.argmax(1), "probabilities": probabilities}


class ImitatesARule(ReplayAgent):
    batch_size = 32

    def act(self, observations, mask):
        return self.network.best_actions(observations)

    def explore(self, envs, chosen, step, steps, rng):
        return epsilon_greedy(chosen, step.mask, 0.3, rng)

    def update(self, batch, weights=None):
        rule = (batch.observation[:, 2] + batch.observation[:, 3] > 0).long()  # push the way that the pole is falling
        loss = nn.functional.cross_entropy(self.network.logits(batch.observation), rule)
        self.optimizer.step(self.optimizer.gradients(loss))


class Cloning(ReplayAlgorithm):
    section = "cloning"
    defaults = {"model": {"hidden": [16]}, "optimizer": {"learning_rate": 0.02}, "replay": {"capacity": 500}}
    cloning: ReplayUpdateSettings = ReplayUpdateSettings(batch_size=32, update_every_steps=2, warmup_steps=50)

    def build_network(self, spaces, bfloat16=False):
        return Imitator(self.build_encoder(spaces), spaces.num_actions)

    def build_agent(self, spaces, device):
        network = self.network_on(spaces, device)
        return ImitatesARule(network, self.build_optimizer(network.parameters()))


def test_an_algorithm_that_shares_no_network_or_agent_with_ours():
    assert_resumes_exactly(Cloning, sizes={"eval.episodes": 2}, max_episode_steps=200)
    policy = drl.load("whole")
    assert policy.score > 150
    assert policy.probabilities([0, 0, 0.1, 1]).argmax() == 1
    with pytest.raises(drl.UserError, match="no values"):
        policy.value([0, 0, 0, 0])


class Constructed(DQNAlgorithm):
    def __init__(self, noise=0.1):
        self.noise = noise


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (DQN, "subclass of drl.algorithms.Algorithm"),
        (ReplayAlgorithm, "must define build_agent and build_network"),
        (Constructed, "cannot have an __init__"),
    ],
)
def test_what_is_no_algorithm_is_refused(algorithm, message):
    with pytest.raises(drl.UserError, match=message):
        drl.train("dqn", "CartPole-v1", algorithm=algorithm)


def test_an_instance_or_an_annotated_class_attribute_is_explained():
    with pytest.raises(ValueError, match=r"pass the class.*drl.train\(CountBased"):
        CountBased(gamma=0.9)
    with pytest.raises(drl.UserError, match="not a CountBased object"):
        drl.train(train(CountBased, steps=1).config)
    with pytest.raises(drl.UserError, match="evaluate takes a policy"):
        drl.evaluate(drl.load("run").network, "CartPole-v1")
    with pytest.warns(UserWarning, match="shadows"):

        class Annotated(DQNAlgorithm):
            base_recipe: str = "rainbow"

    with pytest.raises(drl.UserError, match="annotation makes base_recipe a setting"):
        train(Annotated)
