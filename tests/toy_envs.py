"""Small environments whose right answers are known."""

import os
import signal
import sys
import traceback

import gymnasium as gym
import numpy as np
from ale_py import Action
from gymnasium import spaces


class Tagged(gym.Env):
    """Observes (env, episode, step), and ends its episodes in every way, some after a single step."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, tag=0):
        self.tag, self.episode = tag, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        self.length = self.np_random.choice([1, 1, 2, 5, 11])
        return self.observe()

    def step(self, action):
        self.steps += 1
        ending = self.np_random.integers(1, 4) if self.steps == self.length else 0
        observation, info = self.observe()
        return observation, float(self.np_random.integers(-3, 4)), bool(ending & 1), bool(ending & 2), info

    def observe(self):
        mask = np.arange(3) != (self.episode + self.steps) % 3
        return np.array([self.tag, self.episode, self.steps], np.float32), {"action_mask": mask}


class Loop(gym.Env):
    """One state and a reward of 1 for ever: at γ 0.9 its value is 10, whatever the time limit."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


class Corridor(gym.Env):
    """Three moves that cost 1 each. One action is legal in each cell, and any other raises.

    An illegal action's value stays at its initial 0, above all the true ones: -3, -2 and -1 at γ 1.
    """

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, self.info()

    def step(self, action):
        assert action == self.cell, "an illegal action was taken"
        self.cell += 1
        return self.cell, -1.0, self.cell == 3, False, self.info()

    def info(self):
        return {"action_mask": (np.arange(3) == self.cell).astype(np.int8)}


class Guess(gym.Env):
    """Shows one of two fixed observations from any space, and pays 1 for naming it with action -1 or 0."""

    action_space = spaces.Discrete(2, start=-1)

    def __init__(self, space):
        self.observation_space = space
        space.seed(0)
        self.shown = [space.sample()]
        while np.array_equal(spaces.flatten(space, other := space.sample()), spaces.flatten(space, self.shown[0])):
            pass
        self.shown.append(other)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self.shown[self.answer], {}

    def step(self, action):
        assert action in (-1, 0)
        return self.shown[self.answer], float(action + 1 == self.answer), True, False, {}


class Unrepeatable(gym.Env):
    """Ignores its seed."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return np.random.default_rng().random(2, np.float32), 1.0, False, False, {}


def is_probed():
    """Whether this call comes from the short probe before a run, and so is none of the run's own steps."""
    return any(frame.f_code.co_name == "_random_play" for frame, _ in traceback.walk_stack(sys._getframe()))


class Trap(gym.Wrapper):
    """CartPole, which sends its own process a signal after TRAP="SIGNAL STEPS" steps over all instances."""

    steps = 0

    def __init__(self):
        super().__init__(gym.make("CartPole-v1").unwrapped)

    def step(self, action):
        Trap.steps += not is_probed()
        name, _, steps = os.environ.get("TRAP", "").partition(" ")
        if steps == str(Trap.steps):
            signal.raise_signal(getattr(signal, name))
        return self.env.step(action)


gym.register("Trap-v0", lambda: Trap(), max_episode_steps=500)


class FakeAle:
    """Stands in for ALE's vector env. It has three lives, and nothing moves until FIRE.

    After FIRE each step pays 7, and the fifth costs a life: a whole game scores 105.
    """

    def __init__(self, game, num_envs, *, max_num_frames_per_episode, **options):
        self.ale, self.limit = self, max_num_frames_per_episode // 4
        self.lives, self.flight, self.steps = np.zeros((3, num_envs), np.int32)
        self.over = np.zeros(num_envs, bool)

    def get_action_set(self):
        return [Action.NOOP, Action.FIRE, Action.RIGHT]

    def reset(self, *, seed, options):
        self.restart(options["reset_mask"])
        return self.frames(), {"lives": self.lives.copy()}

    def restart(self, which):
        self.lives[which], self.flight[which], self.steps[which], self.over[which] = 3, 0, 0, False

    def frames(self):
        return np.tile((self.lives * 50 + self.flight * 10).astype(np.uint8)[:, None, None, None], (1, 1, 84, 84))

    def send(self, actions):
        self.actions = actions.copy()

    def recv(self):
        restarting = self.over.copy()
        moving = ((self.flight > 0) | (self.actions == 1)) & ~restarting
        self.flight += moving
        self.steps += 1
        self.lives -= self.flight == 5
        self.flight %= 5
        self.restart(restarting)
        terminated, truncated = self.lives == 0, self.steps >= self.limit
        self.over = terminated | truncated
        return self.frames(), 7 * moving.astype(np.int32), terminated, truncated, {"lives": self.lives.copy()}


class Aim(gym.Env):
    """Shows a number near a million, and pays for an action near one of two far corners of an odd box."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(np.array([[100.0, -1e-3]]), np.array([[300.0, 1e-3]]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.array([1e6 + 1000 * self.side]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = ((action[0, 0] - 200) / 100 - 0.5 * self.side) ** 2 + (action[0, 1] / 1e-3 + 0.5 * self.side) ** 2
        return np.array([1e6]), -1000 * miss, True, False, {}


class Gamble(Loop):
    """One pull of a lever. Action 0 pays 2 for sure, and action 1 pays 8 three times in four, and otherwise -8."""

    def step(self, action):
        return 0, 2.0 if action == 0 else 8.0 if self.np_random.random() < 0.75 else -8.0, True, False, {}


class Fragile(gym.Wrapper):
    """CartPole, which fails after 100 steps as FRAGILE says: by raising, or by ending its process."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1").unwrapped)
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 100 and (how := os.environ.get("FRAGILE")):
            if how == "exit":
                os._exit(7)
            raise OSError("the robot's arm came off")
        return self.env.step(action)


gym.register("Fragile-v0", lambda: Fragile(), max_episode_steps=500)
