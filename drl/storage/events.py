"""TensorBoard's event files, written so that a resumed run still draws one curve."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2

from drl.core.errors import UserError
from drl.core.records import State
from drl.storage.event_records import ChecksumError, pack_record, read_records

_PREFIX = "events.out.tfevents."


class EventLog:
    """Each start opens the next of a numbered series of files.

    `resumed` is the log's state at the checkpoint. Whatever a crash left after that point is cut off the
    files, so every reader sees the purge. PyTorch's writer cannot do this, and puts the host's name in files.
    """

    def __init__(self, folder: Path, step: int, resumed: State | None = None) -> None:
        kept = resumed or {"file": -1}
        files = {int(path.suffix[1:]): path for path in folder.glob(_PREFIX + "[0-9]" * 6)}
        for number, path in files.items():
            if number >= kept["file"]:
                os.truncate(path, min(path.stat().st_size, kept["bytes"] if number == kept["file"] else 0))
        # No name is used twice, since a running TensorBoard remembers how far it has read in each.
        self._number = max(files, default=-1) + 1
        self._file = (folder / f"{_PREFIX}{self._number:06d}").open("xb")
        self._write(0, file_version="brain.Event:2")
        # Tells a TensorBoard that is already running to drop what it holds from this step on. It ignores the first
        # such event that it sees, so a run's first file needs one too.
        self._write(step + 1 if resumed else 0, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=summary_pb2.Summary(value=entries))

    def text(self, step: int, tag: str, text: str) -> None:
        """Shown as a block of code, so that nothing in it is read as Markdown or HTML."""
        indented = "".join(f"    {line}\n" for line in text.splitlines())
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[indented.encode()])
        plugin = summary_pb2.SummaryMetadata.PluginData(plugin_name="text")
        entry = summary_pb2.Summary.Value(
            tag=tag, tensor=tensor, metadata=summary_pb2.SummaryMetadata(plugin_data=plugin)
        )
        self._write(step, summary=summary_pb2.Summary(value=[entry]))

    def image(self, step: int, tag: str, gif: bytes) -> None:
        entry = summary_pb2.Summary.Value(tag=tag, image=summary_pb2.Summary.Image(encoded_image_string=gif))
        self._write(step, summary=summary_pb2.Summary(value=[entry]))

    def _write(self, step: int, **contents: Any) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step, **contents)
        self._file.write(pack_record(event.SerializeToString()))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def state_dict(self) -> State:
        self.flush()
        os.fsync(self._file.fileno())
        return {"file": self._number, "bytes": self._file.tell()}


def read_points(folder: Path, tag: str) -> list[tuple[int, float, float]]:
    """The (step, seconds, value) points of one of a run's curves. Seconds leave out the pauses between its starts."""
    points = []
    wanted, parse, earlier_seconds = tag.encode(), event_pb2.Event.FromString, 0.0
    for path in sorted(folder.glob(f"{_PREFIX}*")):
        with _reading(path):
            if not (records := read_records(path.read_bytes())):
                continue
            origin = parse(records[0]).wall_time - earlier_seconds
            for event in (parse(record) for record in records if wanted in record):
                for entry in event.summary.value:
                    if entry.tag == tag and entry.HasField("simple_value"):
                        points.append((event.step, event.wall_time - origin, entry.simple_value))
                        break
            earlier_seconds = parse(records[-1]).wall_time - origin
    return points


def read_curve(folder: Path, tag: str) -> list[tuple[int, float]]:
    """The (step, value) points of one of a run's curves."""
    return [(step, value) for step, _, value in read_points(folder, tag)]


def read_tags(folder: Path) -> list[str]:
    """Those of a run's curves, in alphabetical order."""
    tags = set()
    for path in folder.glob(f"{_PREFIX}*"):
        with _reading(path):
            events = map(event_pb2.Event.FromString, read_records(path.read_bytes()))
            tags |= {entry.tag for event in events for entry in event.summary.value if entry.HasField("simple_value")}
    return sorted(tags)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ChecksumError, DecodeError) as error:
        raise UserError(f"{path} is damaged. Copy it again from its source.") from error
