"""Dict and Tuple observations with images: their packed rows, their networks, and all that a run does with them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from onnx.reference import ReferenceEvaluator
from support import assert_same_state, train
from test_meta_device import gpu, train_and_resume  # noqa: F401

import drl
from drl.core.errors import NumericalError
from drl.envs import Spaces
from drl.nets import Encoder, Flatten
from drl.nets.encoders.parts import Codes


class Mission(gym.Space):
    """As MiniGrid's, it is no subclass of Text."""

    def __init__(self):
        super().__init__(dtype=str)

    def sample(self, mask=None, probability=None):
        return "go"


def byte_box(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Rig(gym.Env):
    """The grey image's odd size leaves the camera after it unaligned. It fails on an illegal action."""

    action_space, is_strict = spaces.Discrete(3), True
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        arm=spaces.Tuple([byte_box(5, 3), spaces.Text(3), spaces.Discrete(2, start=4), spaces.Box(0, 5000, (2, 4, 4))]),
        camera=byte_box(36, 36, 3),
        degrees=spaces.Box(900, 1100, (2,), np.float64),
        mission=Mission(),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def look(self):
        self.seen = rig_observation(self.np_random)
        return self.seen

    def step(self, action):
        assert not self.is_strict or self.seen["action_mask"][action]
        return self.look(), float(np.sum(action)), self.np_random.random() < 0.1, False, {}


def rig_observation(rng):
    return {
        "action_mask": np.roll(np.array([0, 1, 1], np.int8), rng.integers(3)),
        "arm": (rng.integers(9, size=(5, 3), dtype=np.uint8), "abc", rng.integers(4, 6), 5000 * rng.random((2, 4, 4))),
        "camera": rng.integers(256, size=(36, 36, 3), dtype=np.uint8),
        "degrees": rng.uniform(900, 1100, 2),
        "mission": "go",
    }


class SteeredRig(Rig):
    action_space, is_strict = spaces.Box(-1, 1, (2,)), False


def samples(count):
    return [rig_observation(np.random.default_rng(seed)) for seed in range(count)]


def test_a_row_keeps_bytes_as_bytes_and_gives_every_part_back():
    described, (observation,) = Spaces(Rig.observation_space, Rig.action_space), samples(1)
    row = described.encode(observation)
    assert (row.dtype, len(row)) == (np.uint8, 4 * (3 + 2 + 32 + 2) + 15 + 36 * 36 * 3 + 5)
    for parts in (described.split(row), Spaces.from_json(described.to_json()).split(torch.from_numpy(row))):
        (grey, text, choice, depth) = parts["arm"]
        assert (text, choice.tolist().index(1) + 4, "mission" in parts) == (None, observation["arm"][2], False)
        np.testing.assert_array_equal(grey, observation["arm"][0][None])
        np.testing.assert_array_equal(depth, observation["arm"][3].astype(np.float32))
        np.testing.assert_array_equal(parts["camera"], observation["camera"].transpose(2, 0, 1))
        np.testing.assert_array_equal(parts["degrees"], observation["degrees"].astype(np.float32))
    with pytest.raises(drl.UserError, match=r"spaces\.split"):
        described.split(torch.from_numpy(row).float())


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict(a=byte_box(2, 6, 7, 3), b=spaces.Discrete(3), c=spaces.Box(0, 1, ())),
        spaces.Tuple([byte_box(3, 3)]),
        spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 3], start=[-1, 1])]),
    ],
)
def test_a_batch_is_encoded_as_its_observations_are(space):
    space.seed(0)
    described, rows = Spaces(space, Rig.action_space), [space.sample() for _ in range(4)]
    batch = concatenate(space, rows, create_empty_array(space, 4))
    np.testing.assert_array_equal(described.encode(batch, (4,)), list(map(described.encode, rows)))


def test_small_codes_are_told_apart_and_pictures_are_only_scaled():
    codes = Codes((1, 1, 2), 255, 1 / 255, Flatten)
    key, ball, picture = codes(torch.tensor([[5, 2], [6, 2], [5, 200]], dtype=torch.uint8).view(3, 1, 1, 2))
    assert (key - ball).abs().max() == 1
    assert picture[picture != 0].tolist() == pytest.approx([5 / 255, 200 / 255])


def test_one_hot_codes_make_a_lone_object_stand_out():
    grid = torch.full((1, 1, 2, 5), 2, dtype=torch.uint8)
    grid[0, 0, 0, 0] = 5
    planes = Codes((1, 2, 5), 255, 1 / 255, Flatten, one_hot=True)(grid).view(17, 10)
    lone = [3, *[-1 / 3] * 9]  # one cell in ten, standardised
    assert planes[1 + 5].tolist() == pytest.approx(lone, rel=0.01)
    assert (-planes[1 + 2]).tolist() == pytest.approx(lone, rel=0.01)
    assert planes[1:].count_nonzero() == 20


class Corner(Rig):
    """Like MiniGrid, it shows a small grid of codes."""

    def __init__(self):
        self.observation_space = spaces.Dict(image=byte_box(7, 7, 3), direction=spaces.Discrete(4), mission=Mission())

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        image = self.np_random.integers(11, size=(7, 7, 3), dtype=np.uint8)
        return {"image": image, "direction": 1, "mission": "go"}, 1.0, False, False, {}


def test_minigrid_gets_its_own_recipe_and_exports(monkeypatch):
    spec = gym.envs.registration.EnvSpec("MiniGrid-Corner-v0", Corner, max_episode_steps=5, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    policy = drl.load(drl.train("ppo", spec.id, steps=40, num_envs=2, rollout={"steps": 8}, out="run", quiet=True))
    assert (policy.config.network, policy.config.features.kind) == ("mlp", "one-hot")
    observation = Corner().reset(seed=0)[0]
    inputs = {"observation.image": observation["image"][None], "observation.direction": np.array([1])}
    (value,) = ReferenceEvaluator(str(drl.export(policy, "grid.onnx"))).run(["value"], inputs)
    assert value[0] == pytest.approx(policy.value(observation), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "env", "settings"),
    [
        ("dqn", Rig, {"algorithm": "drq", "dqn.warmup_steps": 20, "dqn.update_every_steps": 4, "dqn.n_step": 2}),
        ("ppo", Rig, {}),
        ("sac", SteeredRig, {"sac.warmup_steps": 20, "sac.update_every_steps": 8, "sac.batch_size": 4}),
    ],
)
def test_a_split_run_equals_an_eager_one_that_never_stopped(recipe, env, settings):
    sizes = {"model.hidden": [8], "model.channels": [2, 2, 2], "eval.episodes": 1, "machine.threads": 1} | settings
    sizes |= {"rollout.steps": 4, "rollout.epochs": 1} if recipe == "ppo" else {"replay.capacity": 50}
    run = partial(drl.train, recipe, env, num_envs=2, horizon_steps=64, max_episode_steps=5, device="cpu", quiet=True)
    assert run(steps=64, out="whole", set=sizes | {"machine.graphs": False}).updates > 4
    run(steps=30, out="split", set=sizes)
    drl.resume("split", env=env, steps=64, quiet=True)
    assert_same_state("whole", "split")


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("recipe", ["rainbow", "ppo"])
def test_on_the_meta_device(gpu, recipe):  # noqa: F811
    class Lenient(Rig):
        is_strict = False  # the meta device does no arithmetic, and so masks nothing

    train_and_resume(gpu, recipe, Lenient, {"model.channels": [2, 2, 2]})


def test_a_policy_acts_alike_singly_in_a_batch_and_exported(capsys):
    policy = drl.load(train(Rig, "ppo", steps=60, quiet=False))
    said = [line for line in "".join(capsys.readouterr()).splitlines() if "Text" in line]
    assert said == ["Text is left out, so the agent does not see observation['arm'][1] or observation['mission']."]
    assert policy.network.observations.mean.tolist() == pytest.approx([1000, 1000], abs=40)
    rows = samples(5)
    actions, values = [policy.act(row) for row in rows], [policy.value(row) for row in rows]
    assert all(row["action_mask"][action] for row, action in zip(rows, actions, strict=True))
    assert policy.act_batch(rows).tolist() == actions

    inputs = {
        f"observation.{key}": np.array([row[key] for row in rows]) for key in ("action_mask", "camera", "degrees")
    }
    inputs |= {f"observation.arm.{index}": np.array([row["arm"][index] for row in rows]) for index in (0, 2, 3)}
    inputs["observation.arm.3"] = inputs["observation.arm.3"].astype(np.float32)
    exported = ReferenceEvaluator(str(drl.export(policy, "rig.onnx"))).run(["action", "value"], inputs)
    assert (exported[0].tolist(), exported[1].tolist()) == (actions, pytest.approx(values, abs=1e-4))

    for key, wrong, message in [("degrees", [np.nan, 0], "NaN"), ("camera", np.zeros((3, 36, 36)), r"\['camera'\] of")]:
        with pytest.raises(drl.UserError, match=message):
            policy.act(rows[0] | {key: wrong})

    tuned = train(Rig, "pqn", steps=1, out="tuned", init_from=policy, set={"pqn.normalise_observations": False})
    encoded, network = policy.encode_batch(rows), policy.network
    expected = network.encoder(network.observations(encoded))
    torch.testing.assert_close(drl.load(tuned).network.encoder(encoded), expected, atol=1e-4, rtol=1e-4)


def test_a_nan_among_the_parts_stops_a_run():
    class Broken(Rig):
        def look(self):
            return super().look() | {"degrees": np.array([0, np.nan])}

    with pytest.raises(NumericalError, match="NaN"):
        train(Broken, steps=8)


class ByName(Encoder):
    def __init__(self, described):
        super().__init__()
        self.features, self.layer = 4, torch.nn.Linear(described.shapes["degrees"][0], 4)

    def forward(self, parts):
        assert "camera" not in parts or (parts["camera"].dtype, parts["camera"].shape[1:]) == (torch.uint8, (3, 36, 36))
        return self.layer(parts["degrees"])


class Flat(Encoder):
    def __init__(self, described):
        super().__init__()
        self.features, self.layer = 4, torch.nn.Linear(described.shape[0], 4)

    def forward(self, vectors):
        return self.layer(vectors)


def only(*keys):
    return lambda: gym.wrappers.FilterObservation(Rig(), ["action_mask", *keys])


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    ("network", "env", "flatten"), [(ByName, only("degrees"), False), (Flat, only("degrees", "camera"), True)]
)
def test_a_users_encoder_gets_parts_if_there_is_an_image_or_it_asks(network, env, flatten):
    with pytest.raises(drl.UserError, match=f"features.flatten={flatten}"):
        train(env, "ppo", network=network, steps=30)
    assert train(env, "ppo", network=network, steps=30, features={"flatten": flatten}).updates
    other = only("degrees") if flatten else only("degrees", "camera")
    assert train(other, "ppo", network=network, steps=30, out="default").updates


def test_a_q_agent_standardises_its_numbers_and_heeds_the_newest_of_stacked_masks():
    def stacked():
        return gym.wrappers.FrameStackObservation(only("degrees", "camera")(), 2)

    policy = drl.load(train(stacked, steps=40, num_envs=2, set={"dqn.warmup_steps": 20}))
    assert policy.network.observations.mean.tolist() == pytest.approx([1000] * 4, abs=40)
    row = stacked().reset(seed=0)[0]
    rows = [row | {"action_mask": np.eye(3, dtype=np.int8)[[action - 1, action]]} for action in range(3)]
    assert list(map(policy.act, rows)) == policy.act_batch(rows).tolist() == [0, 1, 2]


def test_what_was_saved_flattened_stays_flattened():
    env = only("degrees", "camera")
    policy = drl.load(train(env, steps=8, features={"flatten": True}))
    tree = policy.to_tree()
    for key in ("flatten", "codes"):  # as formats 1 and 2 wrote it
        del tree["config"]["features"][key]
    assert tree["spaces"].keys() == {"observation", "action"}
    older, (row,) = drl.Policy.from_tree(tree), samples(1)
    np.testing.assert_allclose(older.spaces.encode(row), spaces.flatten(env().observation_space, row), rtol=1e-6)
    assert drl.evaluate(older, env, episodes=1).mean == drl.evaluate(policy, env, episodes=1).mean
    assert drl.resume("run", env=env, steps=16, quiet=True).steps == 16
    tuned = train(env, steps=8, out="tuned", init_from=older)
    assert (tuned.config.network, tuned.config.features.flatten) == ("mlp", True)
    classic = drl.train("q-learning", env, steps=8, set={"features.kind": "raw", "eval.episodes": 1}, quiet=True)
    assert drl.load(classic).spaces.kind == "vector"
