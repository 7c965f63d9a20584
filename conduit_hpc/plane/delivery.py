"""An owner's part in moving one table's drawn rows from shards into learners' slots."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from mpi4py import MPI

from conduit_hpc.memory.base import SIZE, Int64s
from conduit_hpc.observe.tally import Tally
from conduit_hpc.plane.quotas import Piece, Step, concerning
from conduit_hpc.plane.runway import Runway
from conduit_hpc.planning.plan import Plan, TablePlan
from conduit_hpc.table import draws, ragged
from conduit_hpc.table.outputs import column_offsets
from conduit_hpc.table.shard import Shard
from conduit_hpc.transport.exchange import Blocks, Exchange, Receive, Send
from conduit_hpc.transport.landing import END
from conduit_hpc.transport.window import Window

# Between nodes, a host field this wide is fetched from the shard itself, a row a Get: gathering it first
# would cost a third of the link's bandwidth. A GPU gathers far faster than any link.
DIRECT_FIELD_BYTES = 32 << 10


class Delivery:
    def __init__(
        self,
        plan: Plan,
        table: TablePlan,
        shard: Shard,
        runways: Mapping[int, Runway],
        homes: Int64s,
        exchange: Exchange,
        comm: MPI.Intracomm,
        tally: Tally,
    ) -> None:
        """`runways` are this owner's by learner, and `homes` each learner's owner."""
        self._shard, self._runways, self._homes, self._exchange = shard, runways, homes, exchange
        self._recipe, self._mover = table.recipe, shard.store.reader
        *self._offsets, self._ragged_start = column_offsets(table.recipe.schema, table.batch_size)
        self._tally, self._row_size = tally, sum(field.size for field in table.recipe.schema.fields)
        nodes = [owner.node for owner in plan.all("owner")]
        self._has_peers = len(nodes) > 1
        is_direct = (
            not (table.on_device or plan.learners_on_device)
            and len(set(nodes)) > 1
            and not (table.spec.view or table.is_split)
        )
        self._wide = [is_direct and field.size >= DIRECT_FIELD_BYTES for field in table.recipe.schema.fields]
        self.shard_window = (
            Window.over(comm, shard.store.tiers[0].block) if any(self._wide) and plan.has_rma else None
        )
        self._is_direct = lambda source, taker: bool(
            self.shard_window and nodes[source] != nodes[taker] and not exchange.is_two_sided(source, taker)
        )
        if self._has_peers:
            self._cells = self._mover.reach(exchange.cells)
            self._mover.reach(exchange.arrivals)  # pinned, so that it crosses to a GPU at full speed

    def run(self, steps: Sequence[Step], mass: float, least_mass: float, generation: int) -> None:
        me, homes, shard, drawn = self._exchange.rank, self._homes, self._shard, self._tally.drawn
        sends: list[Send] = []
        work: list[Receive | Callable[[], None]] = []
        shard.store.settle()
        for pieces, served in steps:
            slots = {
                learner: runway.next_slot() for learner, runway in self._runways.items() if served[learner]
            }
            counts = dict.fromkeys(slots, END if pieces is None else 0)
            if pieces is not None and self._has_peers:
                pieces = concerning(pieces, homes, me)
            for piece in map(Piece._make, () if pieces is None else pieces.tolist()):
                if not served[piece.taker]:
                    if piece.source == me:
                        shard.skip(piece.count)
                    continue
                if piece.taker not in slots:
                    home = int(homes[piece.taker])
                    sends.append(Send(home, partial(self._fill, home, drawn(shard.draw(piece.count)))))
                    continue
                counts[piece.taker] += piece.count
                if piece.source == me:
                    work.append(
                        partial(self._gather, piece, slots[piece.taker], drawn(shard.draw(piece.count)))
                    )
                else:
                    work.append(Receive(piece.source, partial(self._fetch, piece, slots[piece.taker])))
            for learner, slot in slots.items():
                runway = self._runways[learner]
                work.append(partial(runway.close, slot, (counts[learner], mass, least_mass, generation)))
                if not self._mover.on_device:
                    work.append(partial(runway.hand_over, runway.filled))
        self._exchange.run(sends, work)
        if self._mover.on_device:  # One wait for all steps, since each may cost a turn on a shared GPU.
            self._mover.synchronize()
            for runway in self._runways.values():
                runway.hand_over(runway.filled)

    def _gather(self, piece: Piece, slot: int, draw: Int64s) -> None:
        runway, (script, spans) = self._runways[piece.taker], self._shard.script(draw)
        self._mover.gather(runway.copies[slot], piece.count, script, piece.offset)
        self._note(piece, slot, draw, spans)

    def _note(self, piece: Piece, slot: int, draw: Int64s, spans: Sequence[Int64s]) -> None:
        self._runways[piece.taker].note(slot, piece.offset, draw, spans)
        ragged_size = sum(int(field[:, 1].sum()) for field in spans) if spans else 0
        self._tally.delivered.add(piece.source, piece.count, piece.count * self._row_size + ragged_size)

    def _fill(self, home: int, draw: Int64s, cell: int) -> tuple[Int64s, Blocks]:
        """The cell gets a batch's columns, and then its ragged values, end to end."""
        script, spans = self._shard.script(draw)
        copies = self._recipe.copies([self._cells + cell + at for at in self._offsets])
        if self.shard_window and self._is_direct(self._exchange.rank, home):
            copies[self._wide, SIZE] = 0
            self.shard_window.expose()
        self._mover.gather(copies, draw.shape[1], script)
        fields = zip(self._offsets, self._recipe.schema.fields, strict=True)
        blocks = [(at, draw.shape[1] * field.size) for at, field in fields]
        if spans:
            start = self._cells + cell + self._ragged_start
            blocks.append((self._ragged_start, ragged.end_to_end(self._mover, np.concatenate(spans), start)))
        self._mover.synchronize()
        return np.concatenate([draw.ravel(), *(field[:, 1] for field in spans)]), blocks

    def _fetch(self, piece: Piece, slot: int, cell: int, note: Int64s) -> None:
        runway, exchange, stored = self._runways[piece.taker], self._exchange, self._shard.store.schema
        draw, sizes = (
            note[: draws.LINES * piece.count].reshape(draws.LINES, -1),
            note[draws.LINES * piece.count :],
        )
        direct = self.shard_window if self._is_direct(piece.source, exchange.rank) else None
        base, blocks, spans = runway.site.address + runway.starts[slot], [], []
        for index, (field, at) in enumerate(zip(self._recipe.schema.fields, self._offsets, strict=True)):
            target = base + at + piece.offset * field.size
            if not (direct and self._wide[index]):
                blocks.append((target, at, piece.count * field.size))
                continue
            for row, record in enumerate(draw[draws.SLOT].tolist()):
                offset = record * stored.record_size + stored.offsets[index]
                direct.get(target + row * field.size, piece.source, offset, field.size)
        if self._recipe.ragged:
            blocks.append((target := runway.make_room(size := int(sizes.sum())), self._ragged_start, size))
            ends = np.cumsum([piece.count * column.repeat for column in self._recipe.ragged])
            spans = np.split(ragged.spans_at(target, sizes), ends[:-1])
        arrivals = (
            self._exchange.arrivals.address if runway.site.on_device and not exchange.cells.on_device else 0
        )
        for target, at, size in blocks:
            exchange.get(arrivals + at if arrivals else target, piece.source, cell + at, size)
        if direct:
            direct.flush(piece.source)
        exchange.flush(piece.source)
        if arrivals:
            for target, at, size in blocks:
                self._mover.copy(target, arrivals + at, size)
            self._mover.synchronize()  # before the next Get overwrites the arrivals
        self._note(piece, slot, draw, spans)
