"""What each optional feature adds to a whole run, through the command line and through Python."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.processes import command_seconds


def costs(recipe: str, env: str, steps: int) -> str:
    """The Python calls share a process that has already trained, so they leave out imports."""
    import drl

    def seconds(name: str, **options: Any) -> float:
        began = time.perf_counter()
        drl.train(recipe, env, steps=steps, out=Path(folder, name), quiet=True, **options)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        drl.train(recipe, env, steps=1, out=(start := Path(folder, "start")), eval={"episodes": 0}, quiet=True)
        times = {
            "drl.train": seconds("plain"),
            "with a callback": seconds("callback", callback=lambda event: event.log("mine", event.steps)),
            "with init_from": seconds("tuned", init_from=start),
            "with eval_env": seconds("apart", eval_env=env),
            "drl train": command_seconds(
                "train", recipe, f"--env={env}", f"--steps={steps}", f"--out={folder}/command", "--quiet"
            ),
        }
    return "\n".join(f"{name}: {each:.1f} s" for name, each in times.items())


ROWS = {
    "features-small": partial(costs, "ppo", "MountainCar-v0", 20_000),
    "features-large": partial(costs, "ppo", "Humanoid-v5", 10_000),
}
