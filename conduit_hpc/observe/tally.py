"""What one owner has moved for one table."""

from collections import Counter
from typing import Any

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import kernel
from conduit_hpc.table.draws import SLOT, VERSION

LINKS = ("local", "node", "network")  # from the owner's own shard, another on its node, or beyond
_DRAWN, _FIRST_TIER, _STALENESS, _MOST_STALE = range(4)


@kernel("void(int64[::1], int64[:, ::1], int64, int64)")
def _count_draw(counts: Int64s, draw: Int64s, split: int, version: int) -> None:
    first = total = most = 0
    for i in range(draw.shape[1]):
        behind = max(version - draw[VERSION, i], 0)
        first, total, most = first + (draw[SLOT, i] < split), total + behind, max(most, behind)
    counts[_DRAWN] += draw.shape[1]
    counts[_FIRST_TIER] += first
    counts[_STALENESS] += total
    counts[_MOST_STALE] = max(counts[_MOST_STALE], most)


class Flow:
    """One direction. Rows and bytes are by link, and counted where they arrive."""

    def __init__(self, links: list[str]) -> None:
        self.links = links  # to each owner
        self.rows, self.bytes = Counter(dict.fromkeys(LINKS, 0)), Counter(dict.fromkeys(LINKS, 0))
        self.seconds = self.link_seconds = 0.0  # The second is part of the first.

    def add(self, source: int, rows: int, size: int) -> None:
        link = self.links[source]
        self.rows[link] += rows
        self.bytes[link] += size

    def summary(self) -> dict[str, Any]:
        times = {"seconds": self.seconds, "link_seconds": self.link_seconds}
        return {"rows": dict(self.rows), "bytes": dict(self.bytes), **times}


class Tally:
    def __init__(self, me: int, nodes: list[int], device_rows: int, row_size: int) -> None:
        """`nodes` are each owner's. A shard's first `device_rows` slots are on a GPU."""
        links = [LINKS[(owner != me) + (node != nodes[me])] for owner, node in enumerate(nodes)]
        self.delivered, self.ingested = Flow(links), Flow(links)
        self.version = 0  # the learners' newest
        self._counts, self._device_rows, self._row_size = np.zeros(4, np.int64), device_rows, row_size

    def drawn(self, draw: Int64s) -> Int64s:
        _count_draw(self._counts, draw, self._device_rows, self.version)
        return draw

    def summary(self) -> dict[str, Any]:
        drawn, on_device, staleness, most = self._counts.tolist()
        rows = {"device": on_device, "host": drawn - on_device}
        return {
            "delivered": self.delivered.summary(),
            "ingested": self.ingested.summary(),
            "drawn": {"rows": rows, "bytes": {tier: count * self._row_size for tier, count in rows.items()}},
            "staleness": {"mean": staleness / max(drawn, 1), "most": most},
        }
