"""The built-in environments, maze files, and solving them."""

import math
import tracemalloc
from collections import Counter, deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import drl
from drl.core.mdp import FiniteMDP
from drl.problems import bicycle, crawler
from drl.problems.layouts import read_layout

MAZE = "S..#\n.X.C\n#..G"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RobotMaze", {}),
        ("Maze", {}),
        ("Maze", {"size": 12, "seed": 3, "slip": 0.2, "observation": "picture"}),
        ("Bicycle", {}),
        ("Crawler", {}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_envs_pass_gymnasiums_checker_and_render(name, options):
    env = gym.make(f"drl/{name}-v0", render_mode="rgb_array", **options)
    check_env(env.unwrapped)
    _, info = env.reset(seed=0)
    before = env.render()
    env.step(env.action_space.sample(info.get("action_mask")))
    assert (before.dtype, before.shape[2]) == (np.uint8, 3)
    assert not np.array_equal(before, env.render())


def test_the_robots_rewards_and_masks():
    env = gym.make("drl/RobotMaze-v0")
    state, info = env.reset()
    assert (state, info["action_mask"].tolist()) == (6, [0, 1, 1, 0])
    assert [env.step(action)[:3] for action in (2, 2, 1, 3)] == [
        (3, -10, False), (0, 0, False), (1, -10, False), (4, -110, True),
    ]  # fmt: skip
    env.reset()
    assert [env.step(1)[:3] for _ in range(2)] == [(7, -10, False), (8, 90, True)]


def test_a_slippery_maze_behaves_as_its_model_says():
    env = gym.make("drl/Maze-v0", layout=MAZE, slip=0.4, charger_reward=0.5).unwrapped
    mdp = FiniteMDP.from_env(env)
    env.reset(seed=0)
    for state, action in np.argwhere(mdp.legal):
        arrivals, total = Counter(), 0.0
        for _ in range(1500):
            env.state = state
            arrival, reward, ended, *_ = env.step(action)
            arrivals[mdp.num_states if ended else arrival] += 1 / 1500
            total += reward / 1500
        expected = mdp.transitions[[state * 4 + action]].toarray()[0]
        assert [arrivals[column] for column in range(len(expected))] == pytest.approx(expected, abs=0.05)
        assert total == pytest.approx(mdp.rewards[state, action], abs=5)


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(2, 9), st.sampled_from(["value", "policy"]))
def test_a_cells_value_is_minus_its_distance_to_an_exit(seed, height, width, method):
    rng = np.random.default_rng(seed)
    cells = rng.choice(list("#..G"), (height, width), p=[0.35, 0.3, 0.3, 0.05])
    cells[0, 0], cells[-1, -1] = "S", "G"
    distances = {tuple(cell): 0 for cell in np.argwhere(cells == "G")}
    queue = deque(distances)
    while queue:
        row, column = here = queue.popleft()
        for near in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            if 0 <= near[0] < height and 0 <= near[1] < width and cells[near] != "#" and near not in distances:
                distances[near] = distances[here] + 1
                queue.append(near)

    plan = drl.solve("drl/Maze-v0", f"{method}-iteration", env_options={"layout": "\n".join(map("".join, cells))})
    places = list(np.ndindex(height, width))
    np.testing.assert_allclose(plan.values, [-distances.get(place, np.nan) for place in places])
    assert plan.unreachable.tolist() == [i for i, at in enumerate(places) if cells[at] != "#" and at not in distances]


def test_cells_that_reach_only_a_mine_are_reported_and_have_a_value():
    plan = drl.solve("drl/Maze-v0", env_options={"layout": "SG#.X"})
    assert plan.to_json()["values"] == [-1, 0, None, -101, 0]
    assert "No exit can be reached from row 1, column 4." in str(plan)


def test_a_best_route_that_ends_on_a_mine_is_pointed_out():
    for length, pointed_out in ((50, False), (130, True)):
        plan = drl.solve("drl/Maze-v0", env_options={"layout": "XS" + "." * length + "G"}, set=["env_options.slip=.0"])
        assert ("mine_reward" in str(plan)) == pointed_out


def test_hopeless_mazes_are_refused():
    Path("walled.txt").write_text("S#G")
    with pytest.raises(drl.UserError, match="no route leads"):
        drl.train("q-learning", "walled.txt")
    options = {"layout": MAZE, "charger_reward": 3}
    for call in (drl.solve, lambda env, **more: drl.train("sarsa", env, **more)):
        with pytest.raises(drl.UserError, match="cycle with positive reward"):
            call("drl/Maze-v0", env_options=options)
    assert math.isfinite(drl.solve("drl/Maze-v0", gamma=0.9, env_options=options).start_value)


@pytest.mark.parametrize("size", [3, 8, 31])
def test_generated_mazes_are_connected_and_follow_their_seed(size):
    plans = [drl.solve("drl/Maze-v0", env_options={"size": size, "seed": seed}) for seed in (0, 0, 1, 2, 3)]
    assert all(plan.unreachable.size == 0 and plan.start_value < 0 for plan in plans)
    layouts = [plan.board.letters.tobytes() for plan in plans]
    assert layouts[0] == layouts[1]
    assert len(set(layouts)) > 1


def test_planning_memory_is_linear_in_the_cells():
    def peak(size):
        tracemalloc.start()
        drl.solve("drl/Maze-v0", env_options={"size": size})
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest / size**2

    assert peak(201) < 1.2 * peak(51)


@given(
    bom=st.sampled_from(["", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str.upper, str.lower]),
    indent=st.sampled_from(["", "    ", "\t"]),
    trailing=st.sampled_from(["", "  ", "\t", "\xa0"]),
    before=st.lists(st.sampled_from(["", " "]), max_size=2),
    after=st.lists(st.sampled_from(["", " "]), max_size=2),
)
def test_mazes_as_people_save_them(tmp_path_factory, bom, newline, case, indent, trailing, before, after):
    rows = [indent + case(row) + trailing for row in MAZE.splitlines()]
    file = tmp_path_factory.getbasetemp() / "saved.txt"
    file.write_bytes((bom + newline.join(before + rows + after)).encode())
    assert read_layout(file) == MAZE


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\nS..\n.G", "line 3, column 3: this row has 2 cells, and the first has 3"),
        (b"S.\n...\n.G", "line 2, column 3: this row has 3 cells"),
        (b"S.\n\n.G", "line 2, column 1: this row has 0 cells"),
        (b"  S.\n  oG", "line 2, column 3: 'o' is not a cell"),
        (b"S .\n..G", "line 1, column 2: ' ' is not a cell"),
        (b"..\n.G", "line 1, column 1 to line 2, column 2: there is no start"),
        (b"\nS.\n.X", "line 2, column 1 to line 3, column 2: there is no exit"),
        (b"S.\nGs", "line 2, column 2: this is a second start"),
        (b" \n", "is empty"),
        ("SG".encode("utf-16"), "not UTF-8"),
        (b"SG" + b"." * 4_000_000, "too large"),
        (b"." * 17_000_000, "too large"),
    ],
    ids=range(12),
)
def test_bad_mazes_say_where(contents, message):
    Path("bad.txt").write_bytes(contents)
    with pytest.raises(drl.UserError, match=rf"bad\.txt.*{message}"):
        drl.solve("bad.txt")


def test_a_maze_of_a_million_cells_is_read():
    Path("large.txt").write_text("\n".join(["S" + "." * 999, *["." * 1000] * 998, "." * 999 + "G"]))
    assert drl.make_env(Path("large.txt")).observation_space.n == 1_000_000


@pytest.mark.parametrize("steering", [-0.7, 0.2])
def test_the_bicycle_follows_the_published_equations(steering):
    steering_rate, tilt, tilt_rate, torque, d = 0.9, 0.05, -0.3, 2.0, 0.013
    c, d_cm, h, length, r, m_c, m_d, m_p, v = 0.66, 0.3, 0.94, 1.11, 0.34, 15, 1.7, 60, 10 / 3.6
    m, spin, phi = m_c + m_p, v / r, tilt + math.atan(d / h)
    r_f, r_b = length / abs(math.sin(steering)), length / abs(math.tan(steering))
    r_cm = math.sqrt((length - c) ** 2 + length**2 / math.tan(steering) ** 2)
    centrifugal = np.sign(steering) * v**2 * (m_d * r / r_f + m_d * r / r_b + m * h / r_cm)
    tilting = m * h * 9.82 * math.sin(phi) - math.cos(phi) * (m_d * r**2 * spin * steering_rate + centrifugal)
    expected = (
        tilting / (13 / 3 * m_c * h**2 + m_p * (h + d_cm) ** 2),
        (torque - 1.5 * m_d * r**2 * spin * tilt_rate) / (0.5 * m_d * r**2),
    )
    assert bicycle.accelerations(steering, steering_rate, tilt, tilt_rate, torque, d) == pytest.approx(expected)
    assert bicycle.accelerations(0, 0, 0, 0, 0, 0) == (0, 0)


@pytest.mark.parametrize("action", range(9))
def test_a_rider_who_does_one_thing_falls_at_12_degrees(action):
    env, tilts, seconds, fallen = gym.make("drl/Bicycle-v0"), [], 0, False
    env.reset(seed=0)
    while not fallen:
        observation, reward, fallen, *_ = env.step(action)
        assert observation in env.observation_space
        tilts.append(math.degrees(abs(observation[2])))
        seconds += reward
    assert max(tilts[:-1]) <= 12 < tilts[-1]
    assert seconds == pytest.approx(0.01 * (len(tilts) - 1))


def test_the_crawler_gains_nothing_by_undoing_a_move():
    table = crawler.CrawlerEnv().P
    distances = [distance for choices in table.values() for [(_, _, distance, _)] in choices.values()]
    assert min(distances) < 0 < max(distances)
    for state, choices in table.items():
        for [(_, arrival, distance, _)] in choices.values():
            assert distance == pytest.approx(-crawler.distance_dragged(arrival, state))
