"""An owner's part in row requests: it has all shards apply the operations that its clients submit."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from conduit_hpc.memory.base import Floats
from conduit_hpc.plane.row_requests import ClearRows, Operation
from conduit_hpc.table.shard import Shard
from conduit_hpc.transport.channel import Channel, Lane


class RowServer:
    def __init__(
        self,
        comm: MPI.Intracomm,
        shard: Shard,
        channels: Iterable[Channel],
        table_index: int,
        clear_rows: Callable[[], None],
    ) -> None:
        """`clear_rows` is collective among the owners in `comm`."""
        self._comm = comm
        self._shard = shard
        self._clients = [(channel, channel.lanes[table_index]) for channel in channels]
        self._clear_rows = clear_rows
        self._ready_clients: list[tuple[Channel, Lane]] = []
        self._was_cleared = False
        self.request_count = 0  # that can be served in this round

    def poll_clients(self) -> bool:
        """Return whether any client has a request. It is served after that client's earlier writes."""
        clients = [
            (channel, lane)
            for channel, lane in self._clients
            if lane.request_count.get() != lane.response_count.get()
        ]
        if clients or self._ready_clients:
            self._ready_clients = [
                (channel, lane)
                for channel, lane in clients
                if lane.inbox.has_dealt_with(lane.request_rows.get())
            ]
            self.request_count = len(self._ready_clients)
        return bool(clients)

    def serve_requests(self, request_counts: Floats) -> bool:
        """Collective among owners, given each one's `request_count`. Return whether the table was cleared."""
        self._was_cleared = False
        for root in np.flatnonzero(request_counts).tolist():
            if root == self._comm.rank:
                for channel, lane in self._ready_clients:
                    self._answer_request(channel, lane)
                self._comm.bcast(None, root)
            else:
                while (operation := self._comm.bcast(None, root)) is not None:
                    self._apply_operation(operation, root)
        return self._was_cleared

    def _answer_request(self, channel: Channel, lane: Lane) -> None:
        root = self._comm.rank
        results = []
        for operation in channel.payload.take():
            self._comm.bcast(operation, root)
            results += [result for result in self._apply_operation(operation, root) if result is not None]
        channel.payload.store(results)
        lane.stale.set(lane.landing.filled.get() if lane.landing else 0)
        lane.response_count.set(lane.request_count.get())
        channel.bell.ring()

    def _apply_operation(self, operation: Operation, root: int) -> Any:
        """On `root`, return every shard's result, once all have applied the operation."""
        result = None
        if isinstance(operation, ClearRows):
            self._clear_rows()
            self._was_cleared = True
        else:
            result = operation.apply_to_shard(self._shard, self._comm.rank)
        return self._comm.gather(result, root)
