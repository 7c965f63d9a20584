"""One table as one owner sees it: its shard, its clients' lanes, and its part in each round."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from mpi4py import MPI

from conduit_hpc.memory import HOST, Block
from conduit_hpc.memory.base import Floats
from conduit_hpc.observe.meter import Note, clock
from conduit_hpc.observe.tally import Flow, Tally
from conduit_hpc.plane.delivery import Delivery
from conduit_hpc.plane.dispatcher import QueueDispatcher, make_dispatcher
from conduit_hpc.plane.ingestion import Ingestion
from conduit_hpc.plane.keeper import Keeper
from conduit_hpc.plane.loans import Loans
from conduit_hpc.plane.minutes import Agenda, Minutes
from conduit_hpc.plane.post import Post
from conduit_hpc.plane.quotas import COUNT, TAKER
from conduit_hpc.plane.row_server import RowServer
from conduit_hpc.plane.runway import FinishingRunway, Runway
from conduit_hpc.plane.stock import Stock
from conduit_hpc.plane.tuner import Tuner
from conduit_hpc.table.ids import Directory
from conduit_hpc.table.queues import QueueShard
from conduit_hpc.table.rules import Fifo
from conduit_hpc.transport.channel import Lane
from conduit_hpc.transport.exchange import Exchange


class ServedTable:
    def __init__(self, post: Post, index: int, stock: Stock) -> None:
        """Collective among owners."""
        plan, comm, gpu, seed = post.plan, post.comm, post.memory, post.job.seed
        lanes = {client: channel.lanes[index] for client, channel in post.channels.items()}
        self._table = table = plan.tables[index]
        self._lanes, self._comm = list(lanes.values()), comm
        me, grain, self.shard, mover = comm.rank, table.grain, stock.shard, stock.shard.store.reader
        self.runways: dict[int, Runway] = {}
        for seat, lane in lanes.items():
            if landing := lane.landing:
                size = landing.slots * landing.slot_size
                columns = gpu.allocate(size) if plan.learners_on_device else Block.of(landing.host_columns)
                kind = FinishingRunway if table.recipe.needs_finish else Runway
                self.runways[seat.index] = kind(table, landing, columns, mover, post.channels[seat].bell)

        homes = np.array([seat.owner for seat in plan.all("learner")])
        self._agenda = Agenda(homes)
        self._demand = self._earlier_demand = [runway.landing.demand() for runway in self.runways.values()]
        self._flushes: list[tuple[Lane, int]] = []
        self._counts = (0, 0, 0)
        self._drawn_generation = range(0)  # the sequence numbers of the last one that was drawn to its end
        self.batches = self.rows = 0

        owners = plan.all("owner")

        def is_two_sided(source: int, taker: int) -> bool:
            return plan.two_sided(owners[source], owners[taker])

        kinds = [HOST, gpu] if plan.device_transfers else [HOST]  # New rows come from the host.
        self._exchanges = [
            Exchange(comm, kind, grain.cells, grain.cell_size, is_two_sided, plan.has_rma) for kind in kinds
        ]
        self._dispatcher = make_dispatcher(table, homes, np.random.SeedSequence(seed, spawn_key=(index, 0)))
        nodes = [owner.node for owner in owners]
        store = self.shard.store
        self._tally = tally = Tally(me, nodes, store.split * store.writer.on_device, table.schema.record_size)
        self._delivery = Delivery(
            plan, table, self.shard, self.runways, homes, self._exchanges[-1], comm, tally
        )
        inboxes = {seat.number: lane.inbox for seat, lane in lanes.items()}
        self.ingestion = Ingestion(
            table, self.shard, inboxes, self._exchanges[0], tally.ingested, stock.backlog
        )
        self.tuner = Tuner(
            plan, table, post.seat, self.runways, self.ingestion, tally, post.meters, self._lanes, post.cores
        )
        self._delivered, self._ingested = post.meter.note("deliver"), post.meter.note("ingest")
        self._starving: list[tuple[Runway, str]] = []
        self._idle_news: object = None  # of the last round, if nobody wanted anything in it
        self._played = 0  # when the last round ended
        self._loans = (
            Loans(cast(QueueShard, self.shard), me, len(homes))
            if isinstance(table.spec.sampler, Fifo)
            else None
        )
        self.keeper = Keeper(post, index, stock, self._dispatcher, self.ingestion, self._loans)
        self.directory = Directory(stock.eras)
        self._row_server = RowServer(comm, self.shard, post.channels.values(), index, self._clear_rows)
        self._take_stock(stock)

    def _take_stock(self, stock: Stock) -> None:
        """Tells the other owners and the clients what this shard starts with."""
        shard, dispatcher = self.shard, self._dispatcher
        origins = np.unique(self.directory.origins(shard.names.inherited)).tolist()
        shards = self._comm.allgather((origins, shard.size, shard.inserted, shard.dropped))
        for owner, (its, size, *_) in enumerate(shards):
            self.directory.enter(owner, its)
            if size and isinstance(dispatcher, QueueDispatcher):
                dispatcher.order.push(np.array([[owner, owner, 0, size]]))
        self._publish(*(sum(its[column] for its in shards) for column in (1, 2, 3)))
        if stock.entry:
            dispatcher.sampled_before, dispatcher.random.bit_generator.state = (
                stock.entry["sampled"],
                stock.entry["random"],
            )

    def listen(self, signalled: bool) -> None:
        """Reads what clients ask for. Priority updates are read after this, so none before it is missed."""
        self._has_drained = False
        if signalled and self._table.spec.is_queue:
            before, has_room = self.ingestion.rows, self.ingestion.drain()
            self._has_drained = self.ingestion.rows > before
            self.let_writers_finish(has_room)
        has_requests = self._row_server.poll_clients()
        self._earlier_demand = self._demand
        self._demand = [runway.landing.demand() for runway in self.runways.values()]
        asking = [
            (lane, asked)
            for lane in self._lanes
            if (asked := lane.flush_asked.get()) != lane.flush_done.get()
        ]
        self._flushes = [(lane, asked) for lane, asked in asking if lane.inbox.taken >= lane.flush_rows.get()]
        self._offer = self.ingestion.offer(is_urgent=bool(asking) or has_requests)

    def let_writers_finish(self, lets: bool) -> None:
        for lane in self._lanes:
            lane.drains.set(lets)

    def record(self, updates_in_flight: bool, returned: set[int]) -> list[float]:
        """Updates for other shards act only after this round's draws, so the demand behind them waits too."""
        shard = self.shard
        record = [
            *(
                shard.size,
                shard.inserted,
                shard.write_count - shard.removed,
                shard.dropped,
                *self._offer,
                shard.mass,
                shard.least_mass,
            ),
            *(shard.tree.highest if shard.tree else 0, shard.oldest_version, self._row_server.request_count),
        ]
        demand = self._earlier_demand if updates_in_flight and shard.tree else self._demand
        for (learner, runway), asks in zip(self.runways.items(), demand, strict=True):
            (blocked, waiting, granted, discarded, generation, version, taken), filled = asks, runway.filled
            is_gone = learner in returned
            credit = (
                0 if is_gone and self._table.independent else runway.landing.count_credits(granted, filled)
            )
            waits = granted >= waiting > filled
            record += credit, granted - discarded, filled - discarded, taken, waits
            record += is_gone or (waits and blocked > filled), version, generation
        return record + [0] * (self._agenda.width - len(record))

    def play(self, records: Floats, stopping: bool, signalled: bool, actors: int) -> bool:
        """Carries out the round that all owners' records call for. False if nothing moved anywhere."""
        if (news := (records.tobytes(), actors, stopping, signalled)) == self._idle_news:
            return self._has_drained  # so that a table that nobody uses costs the others little
        shard, dispatcher, self._idle_news = self.shard, self._dispatcher, None
        minutes = self._agenda.read(records, actors, stopping, signalled)
        total = minutes.total
        self.keeper.taken = minutes.learners.taken
        if self._loans:
            self._loans.settle(minutes.learners)
        if total.requests and not dispatcher.find_expiry_version(minutes):
            self._publish(int(total.size), int(total.inserted), int(total.dropped))
            if self._serve_requests(minutes):
                return True  # After a clear, the records no longer describe the shards.
        self._tally.version = max(minutes.learners.version)
        is_due = total.is_due or total.backlog or any(minutes.learners.waiting)
        if not is_due or (signalled and self._table.spec.is_queue):
            minutes = minutes._replace(total=total._replace(offered=0))
        elif total.backlog:  # It goes first, an owner's at a time, which keeps it in order.
            backlog = minutes.shards.backlog
            offered = backlog * (np.arange(len(backlog)) == backlog.nonzero()[0][0])
            minutes = minutes._replace(
                shards=minutes.shards._replace(offered=offered), total=total._replace(offered=1)
            )
        generation, orders = dispatcher.generation, dispatcher.decide(minutes)
        for runway, reason in self._starving:
            runway.starved[reason] += (clock() - self._played) / 1e9
        self._starving = []
        if orders.generation is not None:
            generation = orders.generation
        if orders.expire:
            self._expire(orders.expire)
            return True
        # Before any batch lands, so that whoever holds one finds the size that goes with it.
        self._publish(int(total.size) - orders.removed, int(total.inserted), int(total.dropped))
        if orders.steps:
            if self._loans:
                self._loans.lend(orders.steps)
            mass = 1.0 if self._table.spec.is_queue else total.mass
            run = partial(self._delivery.run, orders.steps, mass, minutes.shards.least_mass.min(), generation)
            self._timed(run, self._delivered, self._tally.delivered, self._exchanges[-1])
        if stopping:
            for runway in self.runways.values():
                runway.landing.end_after(
                    runway.filled if dispatcher.last_batch is None else dispatcher.last_batch
                )
        if orders.clear:
            self._drawn_generation = range(shard.removed, shard.write_count)
            shard.clear()
        if len(orders.admitted):
            if self._loans:
                self._loans.secure(
                    int(orders.admitted[orders.admitted[:, TAKER] == self._comm.rank, COUNT].sum())
                )
            if shard.tree:
                shard.tree.highest = max(shard.tree.highest, minutes.shards.highest_priority.max())
            run = partial(self.ingestion.run, orders.admitted)
            self._timed(run, self._ingested, self._tally.ingested, self._exchanges[0])
        elif is_due and not orders.clear:
            self.ingestion.decline()
        self.rows = int(total.inserted)
        batch_counts = minutes.learners.delivered
        self.batches = sum(batch_counts) if self._table.independent else min(batch_counts)
        if orders.steps or orders.clear or len(orders.admitted):
            self.tuner.look()
            return True
        self._note_starving(minutes)
        if not (is_due or total.offered or total.requests or stopping):
            self._idle_news = news
        return self._has_drained or total.requests > 0

    def _serve_requests(self, minutes: Minutes) -> bool:
        """Collective among owners. Return whether a request has cleared the table."""
        shard, removed_count = self.shard, self.shard.removed
        # Prefetching removes a generation before the learners finish it. Its rows stay until new ones arrive.
        is_being_read = min(minutes.learners.generation) < self._dispatcher.generation
        if is_being_read and self._drawn_generation.stop == shard.write_count:
            shard.removed = self._drawn_generation.start
        was_cleared = self._row_server.serve_requests(minutes.shards.requests)
        shard.removed = max(shard.removed, removed_count)
        return was_cleared

    def _clear_rows(self) -> None:
        self._drawn_generation = range(self.shard.write_count, self.shard.write_count)
        self.shard.clear()
        self.ingestion.discard_pending_rows()
        self._dispatcher.clear()
        if self._loans:
            self._loans.clear()
        for runway in self.runways.values():
            runway.landing.valid_generation.set(self._dispatcher.generation)
            runway.landing.valid_from.set(runway.filled)
        self._publish(0, *self._counts[1:])
        # The next records then count every batch that a learner took without seeing `valid_from`.
        self._comm.Barrier()

    def summary(self) -> dict[str, Any]:
        counts = {"size": self.shard.size, "inserted": self.shard.inserted, "dropped": self.shard.dropped}
        return self._tally.summary() | counts | {"schedule": self.tuner.summary()}

    @staticmethod
    def _timed(run: Callable[[], None], note: Note, flow: Flow, exchange: Exchange) -> None:
        start, link_seconds = clock(), exchange.link_seconds
        run()
        note(start, end := clock())
        flow.seconds += (end - start) / 1e9
        flow.link_seconds += exchange.link_seconds - link_seconds

    def _note_starving(self, minutes: Minutes) -> None:
        """After a round that had nothing to do, the learners that wait do not wait for the owners."""
        waiting = minutes.learners.waiting
        if any(waiting):
            reason = "rows" if self._table.independent or all(waiting) else "learners"
            self._starving = [
                (runway, reason) for learner, runway in self.runways.items() if waiting[learner]
            ]
            self._played = clock()

    def _expire(self, floor: int) -> None:
        self._flushes = []  # until the counts are known again
        if self._loans:
            self._loans.secure()
        if isinstance(self._dispatcher, QueueDispatcher):
            order = self._dispatcher.order
            survivors = order.survivors(self._comm.rank, cast(QueueShard, self.shard).freshness(floor))
            self._comm.Allreduce(MPI.IN_PLACE, survivors)
            order.shrink(survivors)
        self.shard.expire(floor)

    def _publish(self, size: int, inserted: int, dropped: int) -> None:
        if (size, inserted, dropped) != self._counts:
            self._counts = size, inserted, dropped
            for lane in self._lanes:
                lane.size.set(size)
                lane.inserted.set(inserted)
                lane.dropped.set(dropped)

    def answer_flushes(self) -> bool:
        """Answers those whose rows were in before this round's records were taken."""
        for lane, asked in self._flushes:
            lane.stale.set(lane.landing.filled.get() if lane.landing else 0)
            lane.flush_done.set(asked)
        return bool(self._flushes)

    @property
    def rma_bytes(self) -> int:
        return sum(way.bytes_fetched for way in [*self._exchanges, self._delivery.shard_window] if way)

    def free(self) -> None:
        """Collective among owners."""
        if self._delivery.shard_window:
            self._delivery.shard_window.free()
        for exchange in self._exchanges:
            exchange.free()
