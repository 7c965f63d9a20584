"""The progress display, and the format of the lines that it is made from."""

import json
import math
import os
import time
from datetime import timedelta
from typing import Any

from rich.cells import set_cell_size

from conduit_hpc.observe.terminal import TERMINAL_VARIABLE, escape_text, format_message
from conduit_hpc.observe.totals import Counters, Totals
from conduit_hpc.units import readable_number, readable_time

TERMINAL_INTERVAL, LOG_INTERVAL = 0.25, 10.0
MAX_SHOWN_SCALARS, MAX_SHOWN_KEY_LENGTH = 256, 200
_DIM, _PLAIN, _CLEAR = "\x1b[2m", "\x1b[0m", "\x1b[K"


def encode_scalars(name: str, scalars: dict[str, float]) -> bytes:
    finite = {key: value if math.isfinite(value) else None for key, value in scalars.items()}
    return json.dumps({"time": round(time.time(), 3), "source": name, "scalars": finite}).encode()


def is_scalars_line(line: bytes) -> bool:
    """Distinguish a result of `encode_scalars` from counters without decoding it, by its third key."""
    return line.split(b", ", 2)[2].startswith(b'"scalars"')


class Progress:
    """Formats one redrawn line for a terminal, or plain lines for a log. One thread at a time uses it."""

    def __init__(self) -> None:
        self._columns = int(os.environ.get(TERMINAL_VARIABLE, 0))
        self._interval = TERMINAL_INTERVAL if self._columns else LOG_INTERVAL
        self._scalars: dict[str, float | None] = {}
        self._newest_counters: dict[str, Counters] = {}
        self._start_time = self._shown_time = time.monotonic()

    def add_entry(self, entry: dict[str, Any]) -> None:
        """`entry` is a decoded result of `encode_scalars`, or a rank's counters."""
        if "scalars" not in entry:
            self._newest_counters[entry["source"]] = entry
            return
        self._scalars |= entry["scalars"]
        if len(self._scalars) > MAX_SHOWN_SCALARS:
            self._scalars = dict(list(self._scalars.items())[-MAX_SHOWN_SCALARS:])

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_time >= self._interval

    def format_line(self, row_count: int, batch_count: int) -> str:
        self._shown_time = time.monotonic()
        parts = [
            str(timedelta(seconds=round(self._shown_time - self._start_time))),
            f"rows {row_count:,}",
            f"batches {batch_count:,}",
        ]
        counters = self._newest_counters.get("learner 0")
        learners = Totals([counters] if counters else []).learners
        if latency := learners.latency("sample"):
            share = learners.share(learners.time_in("calls").total())
            parts.append(f"wait {readable_time(latency[0])}, {share:.1%}")
        for key, value in self._scalars.items():
            parts.append(f"{escape_text(key[:MAX_SHOWN_KEY_LENGTH])} {readable_number(value)}")
        line = " | ".join(parts)
        if not self._columns:
            return line + "\n"
        line = set_cell_size(line, self._columns - 1).rstrip()
        return "\r" + line.replace("|", f"{_DIM}│{_PLAIN}") + _CLEAR

    def format_warning(self, message: str) -> str:
        return (f"\r{_CLEAR}" if self._columns else "") + format_message(message)

    def format_summary(self, row_count: int, batch_count: int) -> str:
        line = self.format_line(row_count, batch_count).removesuffix("\n")
        return f"{line}\n{escape_text(Totals(self._newest_counters.values()).bottleneck())}\n"
