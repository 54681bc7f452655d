"""MultiDiscrete, MultiBinary, Tuple and Dict actions, with each convention for their masks."""

import itertools
import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from meta_gpu import MetaGpu
from support import assert_same_state, train
from torch.distributions import Categorical

import drl
from drl.envs import Spaces, find_env
from drl.envs.actions import JointActions, read_actions
from drl.ops.distributions import MultiCategorical

GRID = spaces.MultiDiscrete([[2, 3], [2, 3]], np.int32, start=[[1, -1], [0, 5]])
NESTED = spaces.Dict(
    [("turn", spaces.Discrete(3, start=-1)), ("arm", spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2)]))]
)
FORMS = ("method", "tuple", "key", "joint")


class Dials(gym.Env):
    """Each dial pays its setting, but one setting of each is locked, which only the mask shows. Using it is an error.

    With the form `joint`, the first dial's highest setting also locks the second dial's.
    """

    action_space = spaces.MultiDiscrete([3, 4], start=[1, -1])
    observation_space = spaces.Box(0, 9, (1,))
    metadata = {"render_modes": ["rgb_array"]}
    render_mode = "rgb_array"

    def __init__(self, form="tuple"):
        self.form = form
        if form == "key":
            masks = spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(4)])
            self.observation_space = spaces.Dict(time=Dials.observation_space, action_mask=masks)
        if form == "method":
            self.action_masks = lambda: np.concatenate(self.masks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def observe(self):
        self.masks = tuple(np.int8(np.arange(n) != self.np_random.integers(n)) * (self.time < 4) for n in (3, 4))
        self.table = np.outer(*self.masks)
        self.table[2, 3] *= self.form != "joint"
        time = np.float32([self.time])
        if self.form == "key":
            return {"time": time, "action_mask": self.masks}, {}
        return time, {"method": {}, "tuple": {"action_mask": self.masks}, "joint": {"action_mask": self.table}}[
            self.form
        ]

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.table[tuple(action - [1, -1])], "a locked setting was used"
        self.time += 1
        observation, info = self.observe()
        return observation, float(action.sum()), self.time == 4, False, info

    def render(self):
        return np.zeros((320, 320, 3), np.uint8)


class Switches(gym.Env):
    """Pays for each switch that matches the observation. The mask is Gymnasium's, and forces the last one on."""

    action_space, observation_space = spaces.MultiBinary(4), spaces.MultiBinary(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.integers(2, size=4, dtype=np.int8)
        return self.wanted, {"action_mask": np.int8([2, 2, 2, 1])}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action[3]
        return self.wanted, float((action == self.wanted)[:3].sum()), True, False, {}


@pytest.mark.parametrize("sizes", [[3], [2, 2, 2], [2, 3, 2, 3], [4, 1, 2]])
def test_the_distribution_is_a_product_of_categoricals(sizes):
    rng, distribution = np.random.default_rng(0), MultiCategorical(sizes)
    actions = read_actions(spaces.MultiDiscrete(sizes))
    mask = rng.random((5, sum(sizes))) < 0.6
    mask[:, actions.starts] = True
    logits = distribution.restrict(torch.from_numpy(rng.normal(size=mask.shape)).float(), torch.from_numpy(mask))
    parts = [Categorical(logits=part) for part in logits.split(sizes, 1)]
    chosen = torch.from_numpy(actions.random(mask, rng))
    log_prob, entropy = distribution.log_prob_and_entropy(logits, chosen)
    torch.testing.assert_close(log_prob, sum(part.log_prob(chosen[:, i]) for i, part in enumerate(parts)))
    torch.testing.assert_close(entropy, sum(part.entropy() for part in parts))
    torch.testing.assert_close(distribution.mode(logits), torch.stack([part.mode for part in parts], 1))
    torch.testing.assert_close(
        probabilities := distribution.probabilities(logits), torch.cat([p.probs for p in parts], 1)
    )
    drawn = distribution.sample(logits[:1].numpy().repeat(10_000, 0), rng) + actions.starts
    np.testing.assert_allclose(np.bincount(drawn.ravel(), minlength=sum(sizes)) / 10_000, probabilities[0], atol=0.02)


@pytest.mark.parametrize("space", [GRID, NESTED, spaces.MultiBinary([2, 2])], ids=str)
def test_every_action_is_in_the_space_and_comes_back_from_a_file(space):
    saved = Spaces(spaces.Discrete(2), JointActions(read_actions(space))).to_json()
    joint = Spaces.from_json(saved).actions
    numbers = np.arange(joint.count)
    rows = list(itertools.product(*map(range, joint.parts.sizes)))
    assert gym.vector.utils.batch_space(space, joint.count).contains(joint.batch_for_env(numbers))
    for number, action in enumerate(joint.for_env(numbers)):
        assert space.contains(action)
        assert (joint.from_env(action).item(), *joint.parts.from_env(action)[0]) == (number, *rows[number])


def test_a_mask_allows_what_gymnasium_samples_with_it():
    mask = {"arm": (np.int8([2, 0]), np.int8([0, 1])), "turn": np.int8([1, 0, 1])}
    joint = JointActions(read_actions(NESTED))
    NESTED.seed(0)
    sampled = {joint.from_env(NESTED.sample(mask)).item() for _ in range(60)}
    assert set(np.flatnonzero(joint.read_mask(mask))) == sampled
    for other_form in (flags := joint.parts.read_mask(mask), flags.tolist(), joint.read_mask(mask)):
        assert set(np.flatnonzero(joint.read_mask(other_form))) == sampled
        assert np.array_equal(joint.parts.read_masks(np.array([other_form]))[0], flags)


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Dials.action_space, [1] * 6, "has 7 flags.*This one has 6"),
        (Dials.action_space, ([1] * 4, [1] * 3), r"lengths \[4, 3\]"),
        (Dials.action_space, ([1] * 3, None), "has 7 flags"),
        (Dials.action_space, [1, 1, 1, 0, 0, 0, 0], "no choice in part 1"),
        (Dials.action_space, [0, 0, -1e9, 0, 0, 0, 0], "holds True or 1"),
        (Dials.action_space, [0] + [1] * 11, "forbids combinations"),
        (spaces.MultiBinary(3), [True, False, True], r"give 2 \* flags"),
    ],
)
def test_a_bad_mask_is_named(space, mask, message):
    with pytest.raises(drl.UserError, match=message):
        read_actions(space).read_mask(mask)


def test_flags_of_what_may_be_switched_on_are_not_taken_for_orders():
    class Naive(Switches):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": np.ones(4, np.int8)}

    with pytest.raises(drl.UserError, match=r"give 2 \* flags"):
        find_env(Naive)


@pytest.mark.parametrize(
    ("recipe", "form"), [*(("ppo", form) for form in FORMS), ("dqn", "key"), ("pqn", "method"), ("sarsa", "tuple")]
)
def test_masks_hold_in_training_and_a_split_run_is_exact(recipe, form):
    def run(out, steps):
        settings = {"steps": steps, "horizon_steps": 200, "out": out, "quiet": True}
        if recipe == "sarsa":
            return drl.train(recipe, lambda: Dials(form), eval={"episodes": 2}, **settings)
        return train(lambda: Dials(form), recipe, set={"eval.epsilon": 0.5}, **settings)

    run("whole", 200), run("split", 130), run("split", 200)
    assert_same_state("whole", "split")
    observation, info = (env := drl.make_env(lambda: Dials(form))).reset(seed=0)
    policy, mask = drl.load("whole"), None if form == "key" else info["action_mask"]
    assert np.array_equal(
        policy.act_batch([observation], None if mask is None else [mask])[0], policy.act(observation, mask)
    )
    env.step(policy.act(observation, mask))


def test_a_batch_takes_the_masks_in_a_vector_environments_info():
    policy = drl.load(train(Dials, "ppo", steps=1))
    observations, infos = gym.vector.SyncVectorEnv([Dials] * 8).reset(seed=0)
    singly = list(map(policy.act, observations, infos["action_mask"]))
    assert np.array_equal(policy.act_batch(observations, infos["action_mask"]), singly)


def test_switches_are_learned():
    run = train(Switches, "ppo", steps=1000, set={"optimizer.learning_rate": 0.02, "rollout.steps": 16})
    assert drl.evaluate(run, Switches).mean == 3
    assert drl.evaluate(lambda wanted: [*wanted[:3], 1], Switches, episodes=3).mean == 3
    with pytest.raises(drl.UserError, match="must return one action in MultiBinary"):
        drl.evaluate(lambda wanted: [2, 0, 0, 1], Switches)


def test_too_many_combinations_are_for_policy_gradients():
    class Many(Switches):
        action_space = spaces.MultiBinary(11)

        def reset(self, **options):
            return super().reset(**options)[0], {}

    with pytest.raises(drl.UserError, match=r"takes 1,024 at most.*with 2,048\. Use ppo"):
        train(Many, "dqn")


@pytest.mark.parametrize(("recipe", "form"), [("ppo", "tuple"), ("dqn", "key")])
def test_export_and_video(recipe, form):
    policy = drl.load(train(lambda: Dials(form), recipe, steps=40))
    observations, masks = zip(
        *[(env.reset(seed=seed)[0], env.masks) for seed in range(20) for env in [Dials(form)]], strict=True
    )
    if form == "key":
        given = {f"observation.action_mask.{i}": np.array([mask[i] for mask in masks]) for i in range(2)}
        given["observation.time"] = np.zeros((20, 1), np.float32)
    else:
        given = {"observation": np.array(observations), "mask": np.array(list(map(np.concatenate, masks)), bool)}
    (exported,) = onnxruntime.InferenceSession(drl.export(policy, "policy.onnx")).run(["action"], given)
    assert np.array_equal(exported, policy.act_batch(observations, masks))
    assert drl.watch(policy, "play.gif", env=lambda: Dials(form), overlay=True, episodes=1).lengths == [4]


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_parts_obey_a_gpus_rules(monkeypatch):
    class Free(Switches):
        action_space = GRID

        def reset(self, **options):
            return super().reset(**options)[0], {}

        def step(self, action):
            return self.wanted, 1.0, False, True, {}

    (gpu := MetaGpu()).install(monkeypatch)
    with gpu:
        run = train(Free, "ppo", steps=60, device="auto", sized_for="cuda")
    assert run.updates > 4
    assert gpu.replays > 20
    assert math.isclose(run.score, 1)


def test_tapes_give_the_same_bits_as_eager_calls():
    train(Dials, "ppo", steps=200, out="eager", set={"machine.graphs": False})
    train(Dials, "ppo", steps=200, out="taped")
    assert_same_state("eager", "taped")
