"""Saving touches only the run's own files, and a lost reader or writer does not end a run."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from support import train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import drl
from drl.core.records import Block
from drl.runtime.streams import forgiving_output
from drl.storage import files
from drl.storage.checkpoint import Checkpoints
from drl.storage.events import EventLog
from drl.storage.folder import RunFolder


@pytest.mark.parametrize("recipe", ["dqn", "ppo"])
def test_a_save_deletes_its_own_leftovers_and_nothing_else(recipe):
    train(recipe=recipe, steps=110)
    strangers = {"data.zst", "backup-1.zst", "loop.notes.zst", "download.partial"}
    leftovers = {"loop.replay.blocks.0-7.zst", "loop.rollout.blocks.0-7.zst.partial"}
    for name in strangers | leftovers:
        Path("run/state", name).write_text("mine")
    drl.resume("run", steps=210, quiet=True)
    names = {path.name for path in Path("run/state").iterdir()}
    assert len(names - strangers - {"lock", "state.safetensors"}) == 1
    assert strangers <= names
    RunFolder("run").drop_replay()
    assert {path.name for path in Path("run/state").iterdir()} == (strangers if recipe == "dqn" else names)


def test_blocks_of_every_number_type_come_back(tmp_path):
    kinds = (bool, np.uint8, np.int16, np.int32, np.int64, np.float16, np.float32, np.float64)
    arrays = {np.dtype(kind).name: np.arange(30).reshape(5, 6)[:, ::2].astype(kind, order="F") for kind in kinds}
    arrays["empty"] = np.zeros((5, 0), bool)
    Checkpoints(tmp_path).save({"blocks": {"0": Block(1, lambda: arrays)}})
    loaded = Checkpoints(tmp_path).load()["blocks"]["0"].read()
    np.testing.assert_equal(loaded, arrays)
    assert all(loaded[name].dtype == array.dtype for name, array in arrays.items())


@pytest.mark.parametrize(("winerror", "contents"), [(32, b"new"), (None, b"old")])
def test_a_rename_waits_for_a_reader_on_windows(winerror, contents, monkeypatch):
    Path("policy").write_bytes(b"old")
    refusal = PermissionError("The file is being used by another process")
    refusal.winerror = winerror
    refusals, replace = [refusal] * 2, Path.replace

    def refusing(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refusing)
    with suppress(PermissionError):
        files.write_atomically(Path("policy"), b"new")
    assert [path.read_bytes() for path in Path().iterdir()] == [contents]


def test_a_running_tensorboard_drops_what_the_first_resume_cuts(tmp_path):
    with closing(EventLog(tmp_path, 0)) as log:
        log.scalars(10, {"loss": 1})
        checkpoint = log.state_dict()
        log.scalars(20, {"loss": 2})
    tensorboard = EventAccumulator(str(tmp_path)).Reload()
    with closing(EventLog(tmp_path, 10, checkpoint)) as log:
        log.scalars(15, {"loss": 3})
    assert [point.step for point in tensorboard.Reload().Tensors("loss")] == [10, 15]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("connect", ["pipe", "openpty"])
def test_output_goes_quiet_when_its_reader_leaves(connect, monkeypatch):
    reader, writer = getattr(os, connect)()
    os.close(reader)
    with open(writer, "w") as stream, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", stream)
        with forgiving_output():
            print("x" * 100_000)
            print("more", flush=True)
        print("after the run", flush=True)
        assert os.path.samestat(os.fstat(writer), Path(os.devnull).stat())
