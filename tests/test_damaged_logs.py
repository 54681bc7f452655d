"""A damaged log is never read as other numbers, and one that a crash cut short is not called damaged."""

import shutil
import struct
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
from support import ROOT

import drl
from drl.storage.events import EventLog, read_curve

POINTS = [(10, 10.0), (20, -3.5), (30, 0.0)]


@pytest.fixture
def log():
    """The file, and its size after each point. Its clock is fixed, so that its checksums are too."""
    with patch("drl.storage.events.time", **{"time.return_value": 1e9}), closing(EventLog(Path(), 0)) as events:
        sizes = []
        for step, value in POINTS:
            events.scalars(step, {"train/loss": 1})
            events.scalars(step, {"episode/return": value})
            sizes.append(events.state_dict()["bytes"])
    return next(Path().glob("events.*")), sizes


def test_a_flipped_bit_in_any_byte_is_noticed_and_so_is_a_hole(log):
    file, sizes = log
    whole = file.read_bytes()
    # The very last byte is left alone: as a zero, it would look like a record that was not finished.
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole) - 1)]
    with_hole = whole[: sizes[0]] + bytes(sizes[1] - sizes[0]) + whole[sizes[1] :]
    for damaged in (*flipped, with_hole):
        file.write_bytes(damaged)
        with pytest.raises(drl.UserError, match="is damaged"):
            read_curve(Path(), "episode/return")


@pytest.mark.parametrize("zeros", [0, 4096])
def test_a_log_that_is_cut_anywhere_gives_the_points_before_the_cut(log, zeros):
    file, sizes = log
    whole = file.read_bytes()
    for cut in range(len(whole) + 1):
        file.write_bytes(left := whole[:cut] + bytes(zeros))
        expected = [point for point, size in zip(POINTS, sizes, strict=True) if left.startswith(whole[:size])]
        assert read_curve(Path(), "episode/return") == expected


def test_a_report_leaves_out_a_run_with_a_flipped_return_and_show_refuses_it():
    for name in ("bicycle", "prediction"):
        shutil.copytree(ROOT / "tests/data/format-1" / name, Path("runs", name))
    (file,) = Path("runs/bicycle").glob("events.*")
    log = bytearray(file.read_bytes())
    log[log.index(struct.pack("<f", read_curve(file.parent, "episode/return")[0][1])) + 3] ^= 8
    file.write_bytes(log)
    report = drl.report("runs", "report")
    assert [row["env"] for row in report.scores] == [drl.load("runs/prediction").config.env]
    assert [f"{file} is damaged" in note for note in report.notes] == [True]
    with pytest.raises(drl.UserError, match="is damaged"):
        drl.show("runs/bicycle")
