"""DQN beside Stable-Baselines3 and SBX, and beside the emulator's own limit."""

import json
import statistics
import tempfile
import time
import timeit
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import speeds
from benchmarks.processes import command_seconds, in_new_process
from benchmarks.speeds import PONG

WARMUP_STEPS = 1000
CAPACITY = 100_000  # Stable-Baselines3 would need 56 GB for a million
WITHOUT_EXTRAS = {"dqn.double": False, "dqn.n_step": 1, "model.layer_norm": False}  # the peers' DQN has none of these
_HIDDEN = [128, 128]


@dataclass(frozen=True)
class Work:
    env: str
    num_envs: int
    batch_size: int
    update_every_steps: int
    steps: dict[str, tuple[int, int]]  # timed on each device: by drl, and by its peer
    peers: tuple[str, ...] = speeds.SB3
    recipe: str = "dqn"

    def untimed_steps(self, device: str) -> int:
        """The warm-up, and then long enough for graphs to be captured and caches filled."""
        return WARMUP_STEPS + (4000 if device == "cuda" else 200)


WORKS = {
    "dqn-pong-1": Work(PONG, 1, 32, 4, {"cpu": (3000, 2000), "cuda": (12_000, 3000)}),
    "dqn-pong": Work(PONG, 16, 32, 4, {"cpu": (4000, 2400), "cuda": (120_000, 6000)}),
    "dqn-pong-64": Work(PONG, 64, 128, 16, {"cuda": (300_000, 0)}),
    "dqn-cartpole": Work("CartPole-v1", 8, 64, 4, {"cpu": (40_000, 16_000)}, speeds.SB3_AND_SBX),
    "dqn-large-maze": Work("benchmarks.own_envs:LargeMaze-v0", 8, 64, 4, {"cpu": (2000, 600)}),
    "qr-dqn-acrobot": Work("Acrobot-v1", 8, 64, 4, {"cpu": (20_000, 8000)}, speeds.CONTRIB, "qr-dqn"),
    "qr-dqn-seaquest": Work("SeaquestNoFrameskip-v4", 16, 32, 4, {"cpu": (1600, 1200)}, speeds.CONTRIB, "qr-dqn"),
}
WORKS["dqn-cartpole-1"] = replace(WORKS["dqn-cartpole"], num_envs=1, steps={"cpu": (20_000, 10_000)})


def drl_speed(work: Work, device: str) -> float:
    settings = {
        "device": device,
        "num_envs": work.num_envs,
        "dqn.batch_size": work.batch_size,
        "dqn.update_every_steps": work.update_every_steps,
        "dqn.warmup_steps": WARMUP_STEPS,
        "replay.capacity": CAPACITY,
    }
    if work.peers:
        settings |= WITHOUT_EXTRAS
        settings |= {} if speeds.is_atari(work.env) else {"network": "mlp", "model.hidden": _HIDDEN}
    if work.peers == speeds.CONTRIB:
        settings["dqn.quantiles"] = _quantiles(work)
    return speeds.drl_speed(work.recipe, work.env, settings, work.untimed_steps(device), work.steps[device][0])


def _quantiles(work: Work) -> int:
    return 200 if speeds.is_atari(work.env) else 16


def peer_model(work: Work, device: str, peer: Any, *arguments: Any, **options: Any) -> Any:
    sizes: dict[str, Any] = {} if speeds.is_atari(work.env) else {"net_arch": _HIDDEN}
    sizes |= {"n_quantiles": _quantiles(work)} if work.recipe == "qr-dqn" else {}
    return (peer.QRDQN if work.recipe == "qr-dqn" else peer.DQN)(
        *arguments,
        buffer_size=CAPACITY,
        learning_starts=WARMUP_STEPS,
        batch_size=work.batch_size,
        train_freq=max(1, work.update_every_steps // work.num_envs),
        gradient_steps=max(1, work.num_envs // work.update_every_steps),
        target_update_interval=1000,
        policy_kwargs=sizes,
        device=device,
        **options,
    )


def emulator_speed(num_envs: int) -> float:
    """The limit: every core emulating, in two groups so that none waits, with no network."""
    import numpy as np

    from drl.envs import AtariVector
    from drl.runtime.machine import usable_cores

    size, threads = num_envs // 2, max(1, usable_cores() // 2)
    groups = [AtariVector("pong", size, protocol="classic", threads=threads) for _ in range(2)]
    actions = np.random.default_rng(0).integers(6, size=(600, size))
    for group in groups:
        group.reset(range(size))
        group.send(actions[0])
    began = time.perf_counter()
    for row in actions:
        for group in groups:
            group.recv()
            group.send(row)
    return 2 * actions.size / (time.perf_counter() - began)


def compare(work: Work, device: str) -> str:
    ours = in_new_process(drl_speed, work, device)
    if not work.steps[device][1]:
        limit = in_new_process(emulator_speed, work.num_envs)
        return f"{ours:,.0f} steps/s, {ours / limit:.0%} of the emulator's {limit:,.0f}"
    peer = partial(peer_model, work, device), work.env, work.num_envs, work.untimed_steps(device), work.steps[device][1]
    return speeds.ratios(ours, speeds.time_peers(*peer, work.peers))


VARIANTS = {
    "variants-acrobot": Work("Acrobot-v1", 8, 64, 4, {"cpu": (10_000, 0)}, peers=()),
    "variants-qbert": Work("QbertNoFrameskip-v4", 16, 32, 4, {"cpu": (1000, 0), "cuda": (60_000, 0)}, peers=()),
}


def variants(work: Work, device: str) -> str:
    """No peer has C51, IQN or Rainbow, so each recipe is timed beside dqn's."""
    recipes = ("dqn", "c51", "iqn", "rainbow")
    each = {recipe: in_new_process(drl_speed, replace(work, recipe=recipe), device) for recipe in recipes}
    return "\n".join(f"{recipe}: {speed:,.0f} steps/s ({speed / each['dqn']:.0%})" for recipe, speed in each.items())


def priorities() -> str:
    """All that a million priorities add to one turn of 16 environments, which has four batches of 32."""
    import numpy as np

    from drl.memory import Priorities

    rng, tree, turns = np.random.default_rng(0), Priorities(10**6), 5000
    tree.update(np.arange(10**6), rng.exponential(size=10**6))
    errors, fresh = rng.exponential(size=128), np.arange(16)
    began = time.perf_counter()
    for turn in range(turns):
        tree.remove(fresh + 16 * turn + 96)
        tree.admit(fresh + 16 * turn)
        rows = tree.draw(128, rng)
        tree.weights(rows.reshape(4, 32), 0.5)
        tree.update(rows, errors)
    seconds = (time.perf_counter() - began) / turns
    return f"{seconds * 1e6:.0f} µs a turn, which would allow {16 / seconds:,.0f} steps/s"


def pong_to_18(device: str) -> str:
    results, seconds = [], []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as out:
            whole = command_seconds("train", "pong", "--seed", str(seed), "--device", device, "--out", out, "--quiet")
            summary = json.loads(Path(out, "summary.json").read_text())
        seconds.append(summary["seconds"] - summary["evaluation_seconds"])
        results.append(
            f"seed {seed}: {summary['score']:.1f} after {summary['steps']:,} steps, "
            f"{seconds[-1]:.0f} s of training, {whole:.0f} s in all"
        )
    return "\n".join([f"median {statistics.median(seconds):.0f} s of training", *results])


def full_replay() -> str:
    """Fills a million steps from a recording of random play, and saves and loads them."""
    import resource

    import numpy as np
    import psutil

    from drl.envs import AtariVector
    from drl.memory import Replay
    from drl.runtime.machine import usable_cores
    from drl.storage.checkpoint import Checkpoints

    envs = AtariVector("seaquest", 16, threads=usable_cores())
    envs.reset(range(16))
    recording = [envs.step(row) for row in np.random.default_rng(0).integers(18, size=(500, 16))]
    before = psutil.Process().memory_info().rss
    replay = Replay(1_000_000, envs.frame_shape, np.uint8, 18, num_envs=16, stack=4)
    for turn in range(replay.capacity // 16):
        replay.add(recording[turn % len(recording)])
    held = psutil.Process().memory_info().rss - before
    with tempfile.TemporaryDirectory() as out:
        files = Checkpoints(Path(out), usable_cores())
        whole = timeit.timeit(lambda: files.save(replay.state_dict()), number=1)
        on_disk = sum(path.stat().st_size for path in Path(out).iterdir())
        for turn in range(50_000 // 16):
            replay.add(recording[turn % len(recording)])
        again = timeit.timeit(lambda: files.save(replay.state_dict()), number=1)
        loading = timeit.timeit(lambda: replay.load_state_dict(files.load()), number=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / (before + held)  # Linux counts in kB
    return (
        f"{held / 1e9:.2f} GB in memory\nsaved whole in {whole:.1f} s, to {on_disk / 1e9:.2f} GB\n"
        f"saved 50k steps later in {again:.1f} s\nloaded in {loading:.1f} s\npeak memory {peak:.2f}×"
    )
