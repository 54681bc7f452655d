"""Reading and drawing a run's curves, and the manual's page on watching a run."""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot
from support import ROOT, curve

import drl


@pytest.fixture
def run():
    return drl.train("q-learning", "FrozenLake-v1", steps=3000, out="run", log={"episode_gap_steps": 0}, quiet=True)


def test_the_history_has_every_curve(run):
    steps, values = run.history["episode/length"]
    assert list(zip(steps, values, strict=True)) == curve(run, "episode/length")
    assert run.history.get("settings") is None
    with pytest.raises(KeyError, match=r"^The run in run has no curve 'reward'. It has episode/length, .*info/prob"):
        run.history["reward"]
    assert re.fullmatch(r"Run\(q-learning on FrozenLake-v1: 3,000 steps, score [\d.]+, in run\)", repr(run))


def test_a_short_runs_last_episodes_get_a_point_that_a_resume_replaces():
    def train(out, steps):
        return drl.train("q-learning", "FrozenLake-v1", steps=steps, horizon_steps=1200, out=out, quiet=True)

    (step,), (length,) = train("split", 300).history["episode/length"]
    assert 200 < step <= 300
    assert 2 < length < 50
    assert curve(train("split", 1200), "episode/length") == curve(train("whole", 1200), "episode/length")


def test_a_plot_goes_to_a_file_a_window_or_a_notebook(run, monkeypatch):
    figure = run.plot("pictures/q.svg", tags="train/q")
    assert figure.axes[0].lines[0].get_ydata().tolist() == run.history["train/q"][1].tolist()
    assert "<svg" in Path("pictures/q.svg").read_text()
    with pytest.raises(drl.UserError, match="tags='train/q'"):
        run.plot("train/q")

    matplotlib.use("agg")
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(backend) or pyplot.close())
    for backend in ("module://matplotlib_inline.backend_inline", "TkAgg", "agg"):
        assert not Path("run/curves.png").exists()
        monkeypatch.setattr(pyplot, "get_backend", lambda name=backend: name)
        assert [axes.get_title() for axes in run.plot().axes] == ["episode/return", "eval/return"]
    assert (shown, pyplot.get_fignums(), Path("run/curves.png").exists()) == (["TkAgg"], [], True)


def test_the_examples_on_watching_a_run():
    """But for those of the trackers, which are not installed."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)
    names = {"__name__": "__main__"}
    for code in blocks:
        if not code.startswith(("import wandb", "import mlflow")):
            exec(re.sub(r"steps=20(_0)?00\b", "steps=600", code), names)
    assert names["run"].config.eval_env.startswith("function/CartPole-v1")
