"""A keyed table, as a client sees it: rows that are written, read and cleared by ids of its choice."""

import errno
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from conduit_hpc.limits import describe_descriptor_limit
from conduit_hpc.locks import InterruptSafeLock
from conduit_hpc.plane.depot import ROW_BITS
from conduit_hpc.plane.link import Link
from conduit_hpc.table.checks import vector
from conduit_hpc.table.waiting import Wait
from conduit_hpc.transport.noticeboard import Noticeboard
from conduit_hpc.transport.parcel import Cells, Packer, Parcel, assemble

RETRIES = 100  # of a read, while others keep overwriting its rows


class Counter:
    """A client's requests are the odd versions of a buffer, and its owner's responses the even ones.

    Storing the version commits a request, so an interrupted call takes effect entirely or not at all.
    """

    def __init__(self, buffer: Noticeboard, link: Link) -> None:
        self._buffer = buffer
        self._link = link
        self.lock = InterruptSafeLock()
        self.packer = Packer()

    def send_request(self, *request: Any) -> Any:
        """Return the response, or raise it if it is an error. The caller holds `lock`."""
        buffer = self._buffer
        wait = Wait(None, lambda: f"the owners to answer a keyed {request[0]}")

        def is_answered() -> bool:
            return buffer.version.get() % 2 == 0

        self._link.wait("owner", is_answered, wait)  # The previous call may have been interrupted.
        buffer.post(buffer.version.get() + 1, pickle.dumps(request))
        self._link.wait("owner", is_answered, wait)
        if isinstance(response := pickle.loads(buffer.read()[1].data), Exception):
            raise response
        return response


class KeyedTable:
    """Safe to call from several threads. A call has taken effect for every client when it returns."""

    def __init__(self, name: str, counter: Counter, link: Link) -> None:
        self._name, self._counter, self._fork_guard = name, counter, link.fork_guard
        self._put, self._get = link.meter.timed("write", self._write), link.meter.timed("sample", self._read)

    def put(self, ids: Any, columns: Mapping[str, Any]) -> None:
        """Adds these columns to the rows, or overwrites them."""
        self._fork_guard.check_process("write to a keyed table")
        if len(ids := vector("ids", ids, np.int64)) and columns:
            self._put(ids, columns)

    def get(self, ids: Any, names: Iterable[str]) -> dict[str, Cells]:
        """The caller's own copies of these columns. Raises KeyError if a row lacks one."""
        self._fork_guard.check_process("read a keyed table")
        ids, names = vector("ids", ids, np.int64), [names] if isinstance(names, str) else list(names)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"names must be strings, got {names!r:.100}")
        names = list(map(str.__str__, names))  # The owners may be unable to import a subclass of str.
        return self._get(ids, names) if len(ids) else {name: [] for name in names}

    def clear(self, ids: Any) -> None:
        self._fork_guard.check_process("clear rows of a keyed table")
        self._counter.lock.run(
            self._counter.send_request, "clear", self._name, vector("ids", ids, np.int64).tolist()
        )

    def _write(self, ids: np.ndarray, columns: Mapping[str, Any]) -> None:
        if len(set(id_list := ids.tolist())) < len(id_list):
            raise ValueError("the ids of one put must all differ")
        counter = self._counter
        try:
            with counter.packer.parcel(columns, len(id_list)) as source:
                names = list(map(str.__str__, columns.keys()))
                counter.lock.run(counter.send_request, "put", self._name, id_list, names, source)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise MemoryError(
                    f"put needs a file, and has reached {describe_descriptor_limit()}"
                ) from None
            raise

    def _open_parcels(self, ids: list[int], names: list[str]) -> tuple[np.ndarray, dict[int, Parcel]]:
        """Needs the lock, since the owner keeps copies from other nodes only until the next request."""
        for _ in range(RETRIES):
            with suppress(FileNotFoundError):
                cells, sources = self._counter.send_request("get", self._name, ids, names)
                return cells, {number: Parcel(source) for number, source in sources.items()}
        raise TimeoutError(f"others keep overwriting the rows of '{self._name}' that are being read")

    def _read(self, ids: np.ndarray, names: list[str]) -> dict[str, Cells]:
        cells, parcels = self._counter.lock.run(self._open_parcels, ids.tolist(), names)
        columns = {}
        for name, column_cells in zip(names, cells, strict=True):
            numbers, rows = np.divmod(column_cells, 1 << ROW_BITS)
            order = np.argsort(numbers, kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
            parts = [(indices, parcels[numbers[indices[0]]].cells(name, rows[indices])) for indices in groups]
            columns[name] = assemble(parts, len(ids))
        return columns
