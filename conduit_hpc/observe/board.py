"""Encodes a job's metrics, and its ranks' exposed latencies, as TensorBoard's event records."""

import io
import os
import socket
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from conduit_hpc.observe.files import RecordFile
from conduit_hpc.observe.terminal import escape_text

MAX_COUNTED_TAGS = 100_000
MAX_STEP = 2**63 - 1


class TensorBoardWriter:
    """A point's step is the `steps` or `step` that is logged with it, or else its number.

    SummaryWriter is not used, since a failed write ends its thread and leaves a partial record.
    """

    def __init__(self, directory: Path) -> None:
        name = f"events.out.tfevents.{int(time.time()):010}.{socket.gethostname()}.{os.getpid()}.0"
        self._file = RecordFile(directory / name)
        self._point_counts: Counter[str] = Counter()
        self._has_header = False

    def write_entries(self, entries: Iterable[dict[str, Any]]) -> None:
        writer = RecordWriter(records := io.BytesIO())
        if not self._has_header:
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for entry in entries:
            for event in self._build_events(entry):
                writer.write(event.SerializeToString())
        self._file.path.parent.mkdir(exist_ok=True)
        self._file.append(records.getvalue())
        self._has_header = True

    def _build_events(self, entry: dict[str, Any]) -> Iterable[Event]:
        scalars = dict(entry.get("scalars", {}))
        for call, summary in entry.get("calls", {}).items():
            scalars |= {f"conduit_{call}_{key}_seconds": summary[key] for key in ("median", "p99")}
        logged_step = scalars.get("steps", scalars.get("step"))
        for name, value in scalars.items():
            tag = f"{escape_text(name)}/{entry['source']}"
            if value is not None:
                step = self._point_counts[tag] if logged_step is None else int(logged_step)
                event = Event(wall_time=entry["time"], step=max(-MAX_STEP, min(step, MAX_STEP)))
                event.summary.value.add(tag=tag, simple_value=value)
                yield event
            if tag in self._point_counts or len(self._point_counts) < MAX_COUNTED_TAGS:
                self._point_counts[tag] += 1
