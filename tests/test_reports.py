import csv
import json
import re
import shutil
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from scipy.stats import trim_mean
from support import ROOT, contents, events, python, train

import drl
from drl.algorithms.registry import validate
from drl.config.overrides import from_assignments, merge
from drl.reports import estimates
from drl.reports.atari import game_set, human_normalised
from drl.storage.events import EventLog, read_curve, read_points
from drl.storage.folder import RunFolder

STORED = ROOT / "tests/data/format-1"
BASE = RunFolder(STORED / "breakout").read_config().model_dump(exclude={"clip_rewards", "life_loss_ends_episode"})
CARTPOLE = {"env": "CartPole-v1", "protocol": "none"}


def write_run(path, score=0.0, episodes=(), changes=None, **settings):
    """A finished run of 100 steps, or an unfinished one if it has no score."""
    folder = RunFolder(path)
    folder.state.mkdir(parents=True)
    config = validate(merge(BASE, settings, *from_assignments(changes or {})))
    folder.write_config(config)
    steps = 50 if score is None else config.steps
    summary = json.loads((STORED / "breakout/summary.json").read_text())
    folder.write_summary(summary | {"steps": steps, "score_at_step": steps, "score": score})
    with closing(EventLog(folder.path, 0)) as log:
        for step, value in episodes:
            log.scalars(step, {"episode/return": value})
    return folder


def rows(name):
    return list(csv.DictReader(Path("report", name).read_text().splitlines()))


def test_a_mean_and_its_interval_agree_with_a_case_worked_by_hand():
    # 1, 2 and 6 have mean 3 and variance 7. A table gives t = 4.303 for 2 degrees of freedom, and 12.706 for 1.
    mean, low, high = estimates.mean_over_seeds(np.array([[1, 1, 5], [2, 3, np.nan], [6, np.nan, np.nan]]))
    margins = [4.303 * (7 / 3) ** 0.5, 12.706, np.nan]
    assert mean.tolist() == [3, 2, 5]
    np.testing.assert_allclose([mean - low, high - mean], [margins, margins], rtol=1e-4)


def test_atari_aggregates_agree_with_a_case_worked_by_hand():
    # Freeway runs from 0 to 29.6, and Pong from -20.7 to 14.6. Normalised: 0 and 1, and 2 and 9.
    for number, (game, score) in enumerate([("Freeway", 0), ("Freeway", 29.6), ("Pong", 49.9), ("Pong", 297)]):
        write_run(f"runs/{number}", score, env=f"{game}NoFrameskip-v4", seed=number % 2)
    write_run("runs/spare seed", 21, env="PongNoFrameskip-v4", seed=2)
    write_run("runs/no human score", 1e6, env="TetrisNoFrameskip-v4")
    (row,) = drl.report("runs", "report").atari
    assert (row["games"], row["seeds"]) == (2, 2)
    # The IQM is the mean of Freeway's best draw and Pong's worst: (0 + 2) / 2 at least and (1 + 9) / 2 at most,
    # each with a chance of 3 in 16. Drawing across games could give 0 or 9.
    assert [row["iqm_low"], row["iqm"], row["iqm_high"]] == pytest.approx([1, 1.5, 5])
    assert [row["mean_low"], row["mean"], row["mean_high"]] == pytest.approx([1, 3, 5])


def test_the_bootstrap_is_at_95_percent_and_the_median_is_of_games():
    # The mean of 10 draws from five 0s and five 1s is at most 0.1 with chance 0.011, and 0.2 with chance 0.055.
    interval = estimates.stratified_bootstrap(estimates.mean_game, np.array([[0.0, 1.0] * 5]))
    assert interval == pytest.approx((0.5, 0.2, 0.8))
    assert estimates.median_game(np.array([[0, 2], [0, 10], [6, 8]])) == 5


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (5, 3), (57, 5)])
def test_the_interquartile_mean_is_scipys_trimmed_mean(shape):
    scores = np.random.default_rng(0).lognormal(size=shape)
    assert estimates.interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25, axis=None))


def test_every_game_of_the_standard_sets_has_a_human_score():
    games = ["BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert"]
    assert game_set("atari-5") == [f"ALE/{game}-v5" for game in games]
    assert len({env for env in game_set("atari-57") if human_normalised(env, 0) is not None}) == 57


def test_curves_average_each_seed_before_they_average_seeds():
    write_run("runs/a", episodes=[(9, 0), (10, 2), (30, 5), (500, 5)], **CARTPOLE)
    write_run("runs/b", None, episodes=[(10, 3), (20, 7)], seed=1, **CARTPOLE)
    report = drl.report("runs", "report")
    curve = [(float(row["position"]), row["seeds"], float(row["score"])) for row in rows("curves.csv")[:3]]
    assert curve == [(10, "2", 2), (20, "2", 5), (30, "1", 5)]
    assert [(row["seeds"], row["unfinished"], row["score_low"]) for row in report.scores] == [(1, 1, None)]
    assert "unfinished" in report.notes[0]


def test_the_pause_before_a_resume_is_not_training_time():
    with patch("drl.storage.events.time") as clock:
        clock.time.side_effect = [100, 100, 103, 105, 109, 5000, 5000, 5002]
        with closing(EventLog(Path(), 0)) as log:
            log.scalars(1, {"episode/return": 1})
            log.scalars(2, {"train/loss": 0})
            checkpoint = log.state_dict()
            log.scalars(3, {"episode/return": -1})  # lost in a crash
        with closing(EventLog(Path(), 2, checkpoint)) as log:
            log.scalars(3, {"episode/return": 2})
    assert read_points(Path(), "episode/return") == [(1, 3, 1), (3, 7, 2)]


def test_curves_are_read_as_tensorboard_reads_them_even_if_cut_short():
    run = train(recipe="dqn", steps=300)
    (file,) = run.path.glob("events.*")
    file.write_bytes(file.read_bytes()[:-7])
    for tag in ("episode/return", "speed/steps_per_second"):
        theirs = [(e.step, value.simple_value) for e in events(run) for value in e.summary.value if value.tag == tag]
        assert read_curve(run.path, tag) == theirs != []
    assert drl.report(run, "report").scores[0]["score"] == run.score


def test_only_seeds_are_pooled():
    write_run("runs/plain")
    write_run("runs/seed", seed=1, device="cpu", changes={"log.every_steps": 7, "checkpoint.every_steps": 9})
    write_run("runs/sticky", seed=2, env="ALE/Breakout-v5", protocol="sticky")
    different = {"dqn.n_step": 3, "steps": 200, "eval.epsilon": 0.5, "goal.score": 9, "max_episode_steps": 50}
    for seed, (key, value) in enumerate((different | {"env_options.full_action_space": True}).items(), 3):
        write_run(f"runs/{key}", seed=seed, changes={key: value})
    shutil.copytree("runs/seed", "runs/seed copy")
    report = drl.report(["runs", "runs/plain"], "report")
    assert sorted(row["seeds"] for row in report.scores) == [1] * 7 + [2]
    assert len({(row["env"], row["agent"]) for row in report.scores}) == 8
    assert [row["games"] for row in report.atari] == [1] * 8
    assert len({row["protocol"] for row in report.atari}) == 4
    assert ["seed copy" in note for note in report.notes] == [True]


@pytest.mark.filterwarnings("error")
def test_names_stay_text():
    name = r"=1+$\frac{$<script>{{7*7}}名"
    write_run("runs/a", -3, [(10, 1), (20, 2)], recipe=name, env=f"@../{name}.txt", protocol="none")
    write_run("runs/b", 1, [(10, 1)], recipe=f"_{name}")
    page = drl.report("runs", "report").page.read_text()
    assert "<script" not in page and "&lt;script&gt;{{7*7}}名" in page
    assert set(re.findall(r'(?:src|href)="([^";]*)', page)) == {"data:image/png"}
    first = rows("scores.csv")[0]
    assert (first["env"], first["agent"], first["score"]) == (f"'@../{name}.txt", f"'{name}", "-3.0")
    assert len(list(Path("report").glob("*.png"))) == page.count("<img") == 3


@pytest.mark.parametrize("file", ["config.toml", "summary.json", "events.out.tfevents.000000"])
def test_a_damaged_run_is_named_and_left_out(file):
    write_run("runs/good", 4, **CARTPOLE)
    damaged = write_run("runs/bad", seed=1, **CARTPOLE).path / file
    damaged.write_bytes(damaged.read_bytes()[:12] + b"\xff" * 99)
    report = drl.report("runs", "report")
    assert [row["score"] for row in report.scores] == [4]
    assert [str(damaged) in note for note in report.notes] == [True]
    with pytest.raises(drl.UserError, match=file):
        drl.report("runs/bad", "other")
    assert not Path("other").exists()


def test_a_report_replaces_only_its_own_files():
    assert len(drl.report(STORED, "report").scores) == 4
    Path("report/mine.png").write_text("mine")
    drl.report(STORED / "cartpole", "report")
    names = {path.name for path in Path("report").glob("[!.]*")}
    assert names == {"index.html", "scores.csv", "runs.csv", "curves.csv", "01-CartPole-v1.png", "mine.png"}

    run = write_run("run").path
    before = contents(".")
    for out in (run, run / "config.toml"):
        with pytest.raises(drl.UserError, match="is not a drl report"):
            drl.report(run, out)
    with pytest.raises(drl.UserError, match="no run in typo"):
        drl.report([run, "typo"], "report")
    assert contents(".") == before


def test_help_on_these_commands_imports_nothing_heavy():
    code = """
import sys, drl.cli
for command in ("report", "sweep"):
    drl.cli.app([command, "--help"], standalone_mode=False)
sys.exit(" ".join({"torch", "ray", "optuna", "matplotlib"} & set(sys.modules)) or 0)
"""
    result = python(code)
    assert (result.returncode, result.stderr) == (0, "")
    assert "--keep-replay" in result.stdout


def test_links_are_followed_and_neither_a_device_nor_a_bad_summary_splits_the_rest():
    train(steps=50, out="runs/0")
    train(steps=50, out="elsewhere", seed=1, sized_for="cuda")
    Path("runs/linked").symlink_to(Path("elsewhere").absolute())
    Path("runs/circle").symlink_to(Path("runs").absolute())
    summary = Path(train(steps=50, out="runs/2", seed=2), "summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"seconds": None}))
    report = drl.report("runs", "report")
    assert [row["seeds"] for row in report.scores] == [2]
    assert "summary.json is damaged" in report.notes[0]
