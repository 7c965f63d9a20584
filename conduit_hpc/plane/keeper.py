"""What one owner saves of one table: its shard, and the counts and rows that are outside it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from conduit_hpc.plane.dispatcher import Dispatcher, QueueDispatcher
from conduit_hpc.plane.ingestion import Ingestion
from conduit_hpc.plane.loans import Loans
from conduit_hpc.plane.post import Post
from conduit_hpc.plane.stock import Stock

if TYPE_CHECKING:
    from conduit_hpc.table.saving.archive import ArchiveWriter

LENT, HELD, GROUP_REMAINDER, BACKLOG, WAITING = range(5)  # the parts of a queue, from its front


class Keeper:
    def __init__(
        self,
        post: Post,
        index: int,
        stock: Stock,
        dispatcher: Dispatcher,
        ingestion: Ingestion,
        loans: Loans | None,
    ) -> None:
        self._table, self._me, self._seed = post.plan.tables[index], post.seat.index, post.job.seed
        self._shard, self._tag, self._eras = stock.shard, stock.tag, stock.eras
        self._dispatcher, self._ingestion, self._loans = dispatcher, ingestion, loans
        self._group = f"tables/{self._table.name if self._table.name.isidentifier() else index}"
        self.taken: Sequence[int] = ()  # each learner's batches

    def save(self, archive: "ArchiveWriter") -> dict[str, Any]:
        """Returns the shard's summary. A queue's has `runs`: places in the queue, and their rows."""
        from conduit_hpc.table.saving.snapshot import save_shard

        shard, dispatcher, me = self._shard, self._dispatcher, self._me
        if not self._table.spec.is_queue:
            return save_shard(archive, self._group, shard, shard.oldest)
        first = (
            shard.write_count if dispatcher.is_open else shard.oldest
        )  # A generation that is begun is spent.
        held = (
            dispatcher.order.runs_in(me)
            if isinstance(dispatcher, QueueDispatcher)
            else [(me, shard.write_count - first)]
        )
        if self._loans:
            self._loans.secure()
        loans = self._loans.open if self._loans else ()
        backlog, waiting = list(self._ingestion.backlog), self._ingestion.waiting()
        lent = [loan.rows for loan in loans if loan.rows]
        summary = save_shard(archive, self._group, shard, first, lent, backlog + waiting)
        later = [sum(rows.size for rows in part) for part in (backlog, waiting)]
        runs = [((LENT, *loan.place), loan.count) for loan in loans]
        runs += [((HELD, place, 0), rows) for place, rows in held]
        remainder = self._ingestion.group_remainder  # It is 0 while there is a backlog.
        runs += [((BACKLOG, me, 0), later[0]), ((GROUP_REMAINDER, me, 0), remainder)]
        runs += [((WAITING, me, 0), later[1] - remainder)]
        return summary | {"runs": runs, "inserted": summary["inserted"] + sum(later)}

    def entry(self, shards: Sequence[dict[str, Any]], version: int) -> dict[str, Any]:
        """The table's in the manifest, from every owner's summary."""
        from conduit_hpc.table.saving.settings import describe

        table, dispatcher = self._table, self._dispatcher
        entry = {
            "settings": describe(table.spec, table.schema),
            "group": self._group,
            "shards": shards,
            "capacities": table.capacities,
            "tag": self._tag,
            "eras": self._eras,
            "version": version,
            "sampled": dispatcher.sampled_before + sum(self.taken) * table.batch_size,
            "seed": self._seed,
            "random": dispatcher.random.bit_generator.state,
        }
        if not table.spec.is_queue:
            return entry
        runs: list[Any] = []
        for source, shard in enumerate(shards):
            places, counts = zip(*shard.pop("runs"), strict=True)
            runs += zip(places, [source] * len(counts), accumulate(counts, initial=0), counts, strict=False)
        return entry | {"sampled": 0, "runs": [run for _, *run in sorted(runs)]}
