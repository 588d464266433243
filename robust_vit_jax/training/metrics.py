"""`metrics.jsonl` and the TensorBoard events."""

import json
import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

METRICS_FILE = "metrics.jsonl"


class MetricsWriter:
    """Appends after `step`. Lines past that step, from an interrupted run, are dropped."""

    def __init__(self, workdir: Path, step: int) -> None:
        path = workdir / METRICS_FILE
        if path.exists():
            os.truncate(path, _length_through(path, step))
        self._lines = path.open("a")
        # TensorBoard's own file writer would import TensorFlow wherever that is installed.
        events = workdir / f"events.out.tfevents.{time.time_ns()}"
        self._events = RecordWriter(events.open("wb"))
        self._event(file_version="brain.Event:2")
        # This tells TensorBoard to forget the same steps.
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        self._lines.write(json.dumps({"step": step, **values}) + "\n")
        self._lines.flush()
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._event(step=step, summary=Summary(value=scalars))

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _event(self, **fields: object) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def _length_through(path: Path, step: int) -> int:
    length = 0
    for line in path.read_bytes().splitlines(keepends=True):
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
        except (ValueError, KeyError, TypeError):
            pass  # Not ours to judge: keep it.
        length += len(line)
    return length
