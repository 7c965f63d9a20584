"""An owner's part in moving one table's new rows from inboxes into shards."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from conduit_hpc.memory import HOST
from conduit_hpc.memory.base import Int64s
from conduit_hpc.observe.tally import Flow
from conduit_hpc.plane.history import History
from conduit_hpc.plane.quotas import SOURCE, TAKER, Piece
from conduit_hpc.planning.plan import Ingesting, TablePlan
from conduit_hpc.planning.scheduler import LINGER
from conduit_hpc.table.priorities import fill_defaults
from conduit_hpc.table.rows import Rows, address, joined
from conduit_hpc.table.shard import Shard
from conduit_hpc.transport.exchange import Blocks, Exchange, Receive, Send
from conduit_hpc.transport.inbox import Inbox

DRAINED_BYTES = 256 << 20  # of a queue, on one owner


class OpenGroup(NamedTuple):
    """The rows of one write that are partly in a queue. No other row may enter before the remainder."""

    client: int
    remainder: int


class Ingestion:
    def __init__(
        self,
        table: TablePlan,
        shard: Shard,
        inboxes: Mapping[int, Inbox],
        exchange: Exchange,
        flow: Flow,
        backlog: list[Rows],
    ) -> None:
        """`inboxes` are by a number that no other client of the job has. `exchange` is in host memory."""
        self._shard, self._exchange, self._schema = shard, exchange, table.schema
        self._inboxes, self._segment_rows = deque(inboxes.items()), table.grain.segment_rows
        self._offers: list[int] = []
        self._seen: list[int] = []  # each inbox's rows so far
        self._flow, self._segment, self._last_empty = flow, 1, 0.0
        self.rows = 0  # taken from the inboxes
        self.backlog, self._drained, self._drained_size = deque(backlog), list[Rows](), 0
        self._marks: list[tuple[Inbox, int]] = []
        self._open_group: OpenGroup | None = None
        view = table.spec.view if len(table.capacities) > 1 else None
        self._histories = {client: History(view.reach.overlap) for client in inboxes} if view else {}

    def follow(self, schedule: Ingesting) -> None:
        self._segment = schedule.segment
        for _, inbox in self._inboxes:
            inbox.overlaps.set(schedule.overlap)

    @property
    def group_remainder(self) -> int:
        """The rows that complete the queue's last group. They are the first that `waiting` returns."""
        return self._open_group.remainder if self._open_group else 0

    def offer(self, is_urgent: bool) -> tuple[int, bool, int, int, int]:
        """Its part of a `ShardRecord`."""
        pending = [inbox.pending() for _, inbox in self._inboxes]
        self._seen = [inbox.taken + rows for (_, inbox), rows in zip(self._inboxes, pending, strict=True)]
        self._offers = [min(rows, self._segment_rows) for rows in pending]
        offered, now = sum(self._offers), time.monotonic()
        if not offered:
            self._last_empty = now
        is_urgent = is_urgent or bool(self._marks)
        is_due = offered >= self._segment or (offered > 0 and (is_urgent or now - self._last_empty > LINGER))
        backlog = self.backlog[0].size if self.backlog else 0
        context = sum(history.most for history in self._histories.values())
        return offered, is_due, backlog, self.group_remainder, context

    def mark(self) -> None:
        self._marks = [(inbox, inbox.taken + inbox.pending()) for _, inbox in self._inboxes]

    def has_reached_marks(self) -> bool:
        self._marks = [(inbox, rows) for inbox, rows in self._marks if not inbox.has_dealt_with(rows)]
        return not self._marks

    def drain(self) -> bool:
        """Sets a stopping queue's new rows aside for a checkpoint. False once it has no room for more."""
        for inbox in self._sort_inboxes():
            for rows in inbox.take(inbox.pending()) if self._drained_size < DRAINED_BYTES else ():
                self._drained.append(joined([rows]))
                self._drained_size += 1024 + sum(
                    part.nbytes for part in (*rows.columns, *rows.flats, rows.labels)
                )
                self.rows += rows.size
            inbox.release()
        return self._drained_size < DRAINED_BYTES

    def waiting(self) -> list[Rows]:
        """What writers have handed to a queue that is not in it yet."""
        return self._drained + [rows for inbox in self._sort_inboxes() for rows in inbox.peek()]

    def _sort_inboxes(self) -> list[Inbox]:
        """Return the inboxes, beginning with that of the open group."""
        first_client = self._open_group.client if self._open_group else None
        return [inbox for _, inbox in sorted(self._inboxes, key=lambda entry: entry[0] != first_client)]

    def discard_pending_rows(self) -> None:
        """Drop every row that is on its way into the table, and the steps kept for a change of shard."""
        for _, inbox in self._inboxes:
            self.rows += sum(rows.size for rows in inbox.take(inbox.pending()))
            inbox.release()
        for history in self._histories.values():
            history.clear()
        self.backlog.clear()
        self._drained.clear()
        self._drained_size = 0
        self._open_group = None

    def decline(self) -> None:
        """Tells the writers whose offers are left that the table has no room for them."""
        for (_, inbox), left, seen in zip(self._inboxes, self._offers, self._seen, strict=True):
            if left:
                inbox.decline(seen)

    def run(self, pieces: Int64s) -> None:
        """Rows leave inboxes and enter shards in the order of the pieces, which a queue relies on."""
        me, cell_rows = self._exchange.rank, self._exchange.cell_size // self._schema.row_size
        sends: list[Send] = []
        steps: list[Receive | Callable[[], None]] = []
        if len(pieces) > 1:
            pieces = pieces[(pieces[:, SOURCE] == me) | (pieces[:, TAKER] == me)]
        for piece in map(Piece._make, pieces.tolist()):
            if piece.source == piece.taker == me:
                steps += [partial(self._write, me, *segment) for segment in self._take(piece)]
            elif piece.source == me:
                cells = [
                    (rows.part(first, min(rows.size - first, cell_rows)), client)
                    for rows, client in self._take(piece)
                    for first in range(0, rows.size, cell_rows)
                ]
                sends += [
                    Send(piece.taker, partial(self._fill, *cell, cell is not cells[-1])) for cell in cells
                ]
            elif piece.taker == me:
                steps.append(Receive(piece.source, partial(self._fetch, piece.source)))
        self._exchange.run(sends, steps)
        for _, inbox in self._inboxes:
            inbox.release()
        self.decline()
        self._inboxes.rotate()  # When room is short, writers take turns.
        self._last_empty = time.monotonic()

    def _write(self, source: int, rows: Rows, client: int) -> None:
        before, size = self._shard.inserted, sum(part.nbytes for part in (*rows.columns, *rows.flats))
        self._shard.write(rows, client)
        self._flow.add(source, self._shard.inserted - before, size)

    def _take(self, piece: Piece) -> list[tuple[Rows, int]]:
        """Segments, each with its client."""
        segments, count = [], piece.count
        if self.backlog:
            rows = self.backlog.popleft()
            if count < rows.size:
                self.backlog.appendleft(rows.part(count, rows.size - count))
            return [(rows.part(0, count), 0)]
        self.rows += count
        for index, (client, inbox) in enumerate(self._inboxes):
            if not (taken := min(count, self._offers[index])):
                continue
            if self._open_group and client != self._open_group.client:
                continue
            self._offers[index], count = self._offers[index] - taken, count - taken
            history = self._histories.get(client)
            if history and history.taker != piece.taker:
                segments += [(context, client) for context in history.context()]
                history.taker = piece.taker
            for rows in inbox.take(taken):
                if tree := self._shard.tree:  # here, where a writer's rows are still together
                    tree.highest = fill_defaults(rows.priorities, tree.highest)
                if history:
                    history.remember(rows)
                segments.append((rows, client))
            remainder = inbox.count_group_remainder()
            self._open_group = OpenGroup(client, remainder) if remainder else None
        return segments

    def _fill(self, rows: Rows, client: int, more: bool, cell: int) -> tuple[Int64s, Blocks]:
        target = start = self._exchange.cells.address + cell
        for part in (*rows.columns, *rows.flats):
            HOST.copy(target, address(part), part.nbytes)
            target += part.nbytes
        return np.append(rows.labels, [rows.size, client, more]), [(0, target - start)]

    def _fetch(self, source: int, cell: int, note: Int64s) -> bool:
        count, client, more = note[-3:].tolist()
        labels, arrivals = note[:-3].reshape(-1, count), self._exchange.arrivals
        ragged_sizes = labels[len(labels) - len(self._schema.ragged) :].sum(1)
        ends = np.cumsum([count * self._schema.record_size, *ragged_sizes])
        self._exchange.get(arrivals.address, source, cell, int(ends[-1]))
        self._exchange.flush(source)
        records, *flats, _ = np.split(arrivals.owner, ends)
        self._write(source, Rows([records.reshape(count, -1)], [*flats], labels, packed=True), client)
        self._shard.store.writer.synchronize()  # before the next Get overwrites the arrivals
        return bool(more)
