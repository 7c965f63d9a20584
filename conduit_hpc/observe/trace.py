"""Encodes all ranks' spans as one timeline, in the Trace Event format that Perfetto opens."""

import json
from collections.abc import Iterable, Iterator

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.observe.meter import KINDS

Track = tuple[int, str, Int64s]  # a node, a rank's name, and its spans
SPANS_PER_CHUNK = 1 << 14


def _encode_name(what: str, name: str, node: int, thread: int) -> str:
    return json.dumps(
        {"ph": "M", "name": f"{what}_name", "pid": node + 1, "tid": thread, "args": {"name": name}}
    )


def encode_trace(hosts: list[str], tracks: Iterable[Track], origin: int) -> Iterator[str]:
    """Yield the file in chunks. A node is a process, and a rank a thread.

    `origin` is time 0, in nanoseconds since 1970.
    """
    processes = (_encode_name("process", host, node, 0) for node, host in enumerate(hosts))
    yield '{"traceEvents": [\n' + ",\n".join(processes)
    for thread, (node, name, spans) in enumerate(tracks, len(hosts) + 1):
        yield ",\n" + _encode_name("thread", name, node, thread)
        spans = spans[np.lexsort((-spans[:, 2], spans[:, 1]))]
        for offset in range(0, len(spans), SPANS_PER_CHUNK):
            yield "".join(
                f',\n{{"ph":"X","name":"{KINDS[kind]}","pid":{node + 1},"tid":{thread},'
                f'"ts":{(start - origin) / 1e3:.3f},"dur":{duration / 1e3:.3f}}}'
                for kind, start, duration in spans[offset : offset + SPANS_PER_CHUNK].tolist()
            )
    yield "\n]}\n"
