"""Keyed tables on an owner. It holds its clients' parcels, and the first owner knows where each cell is."""

import itertools
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from conduit_hpc import limits
from conduit_hpc.memory.shared import SharedFile
from conduit_hpc.planning.plan import Seat
from conduit_hpc.transport.parcel import MAX_INLINE_BYTES, Label
from conduit_hpc.units import readable_size

if TYPE_CHECKING:
    from conduit_hpc.plane.post import Post

ROW_BITS = 28  # A cell is `parcel << 28 | row`, and a parcel `serial * owners + holder`.
MOST_CROSSING = 1 << 30  # bytes of a parcel, in a job of several nodes
DEFAULT_SHARE = 0.5  # of a node's free memory
RESERVED_DESCRIPTORS = 128  # for MPI's connections and the logs, or a quarter of a lower limit
INLINE_PARCELS_PER_MESSAGE = 1024


class Index:
    def __init__(self) -> None:
        self._tables: defaultdict[str, defaultdict[str, dict[int, int]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self._live: Counter[int] = Counter()  # each parcel's cells
        self.files: dict[int, Label | None] = {}  # None for an inline parcel

    def enter(
        self, table: str, ids: list[int], names: list[str], parcel: int, file: Label | None
    ) -> list[int]:
        """Like `remove`, it returns the parcels that have no cell left."""
        self._live[parcel], self.files[parcel] = len(ids) * len(names), file
        freed = self.remove(table, ids, names)
        for name in names:
            self._tables[table][name].update(zip(ids, itertools.count(parcel << ROW_BITS)))
        return freed

    def remove(self, table: str, ids: list[int], names: list[str] | None = None) -> list[int]:
        columns = self._tables[table]
        gone = Counter(
            columns[name].pop(row) >> ROW_BITS
            for name in names or list(columns)
            for row in columns[name].keys() & ids
        )
        self._live.subtract(gone)
        freed = [parcel for parcel in gone if not self._live[parcel]]
        for parcel in freed:
            del self._live[parcel], self.files[parcel]
        return freed

    def find(self, table: str, ids: list[int], names: list[str]) -> np.ndarray:
        cells = np.empty((len(names), len(ids)), np.int64)
        for line, name in enumerate(names):
            try:
                cells[line] = list(map(self._tables[table].get(name, {}).__getitem__, ids))
            except KeyError as error:
                raise KeyError(f"row {error} of '{table}' has no column '{name}'") from None
        return cells


class HeldParcel(NamedTuple):
    content: BinaryIO | bytes
    table: str
    size: int


@dataclass
class Reading:
    """A client's `get`, whose parts arrive in any order. The copies last until the client's next request."""

    cells: np.ndarray | None = None
    parcel_count: int = 0
    sources: dict[int, Label | bytes] = field(default_factory=dict)
    copies: list[SharedFile] = field(default_factory=list)


def _check_descriptor(file: BinaryIO) -> None:
    """Close `file` and raise MemoryError if its descriptor, which was the lowest free one, is reserved."""
    limit = limits.get_descriptor_limit()
    if file.fileno() >= limit - min(RESERVED_DESCRIPTORS, limit // 4):
        file.close()
        raise MemoryError(
            f"each stored put of over {readable_size(MAX_INLINE_BYTES)} is an open file, and the owner has "
            f"reached {limits.describe_descriptor_limit()}: clear some rows, put more rows at a time, "
            "or raise the limit"
        )


class Depot:
    """Owners call each other's methods by letter."""

    def __init__(self, post: "Post", mail: Callable[[int, bytes], None]) -> None:
        self._post, self._mail, self._me = post, mail, post.seat.index
        self._nodes = [owner.node for owner in post.plan.all("owner")]
        self._index, self._serials = Index(), itertools.count()
        self._held: dict[int, HeldParcel] = {}
        self._used: Counter[str] = Counter()
        self._asked: dict[Seat, int] = {}
        self._readings: dict[Seat, Reading] = {}
        self._is_busy = False

    def listen(self) -> bool:
        """True if anything has happened since the last call."""
        for client, board in self._post.counters.items():
            if (version := board.version.get()) % 2 and version != self._asked.get(client):
                self._asked[client] = version
                self._readings.pop(client, None)
                kind, *request = pickle.loads(board.read()[1].data)
                if kind == "get":
                    self._readings[client] = Reading()
                if kind == "put":
                    self._hold(client, *request)
                else:
                    self._call(0, f"_{kind}", client, *request)
        was_busy, self._is_busy = self._is_busy, False
        return was_busy

    def act_on(self, letter: bytearray) -> None:
        self._call(self._me, *pickle.loads(letter))

    def _call(self, owner: int, method: str, *arguments: Any) -> None:
        self._is_busy = True
        if owner == self._me:
            getattr(self, method)(*arguments)
        else:
            self._mail(owner, pickle.dumps((method, *arguments)))

    # On the client's owner

    def _answer(self, client: Seat, answer: Any) -> None:
        self._post.counters[client].post(self._asked[client] + 1, pickle.dumps(answer))
        self._post.channels[client].bell.ring()
        self._is_busy = True

    def _hold(
        self, client: Seat, table: str, ids: list[int], names: list[str], source: Label | bytes
    ) -> None:
        label = None
        try:
            if isinstance(source, bytes):
                self._check_room(table, len(source))
                held = HeldParcel(content=source, table=table, size=len(source))
            else:
                self._check_room(table, size := os.stat(source.path).st_size)
                _check_descriptor(file := source.open())  # which fails if the call has been interrupted
                held = HeldParcel(content=file, table=table, size=size)
                label = Label.of(file)
        except (OSError, MemoryError, ValueError) as error:
            return self._answer(client, error)
        parcel = next(self._serials) * len(self._nodes) + self._me
        self._held[parcel] = held
        self._used[table] += held.size
        self._call(0, "_put", client, table, ids, names, parcel, label)

    def _check_room(self, table: str, size: int) -> None:
        node = self._post.seat.node
        if size > MOST_CROSSING and len(self._post.plan.nodes) > 1:
            raise ValueError(
                f"on several nodes a put takes at most 1 GiB, and this one has {readable_size(size)}"
            )
        room = self._post.job.keyed[table].memory or DEFAULT_SHARE * self._post.plan.nodes[node].host_memory
        if self._used[table] + size > (room := room / self._nodes.count(node)):
            raise MemoryError(
                f"'{table}' holds {readable_size(self._used[table])} of {readable_size(room)} here, and "
                f"has no room for {readable_size(size)}: clear some rows, or raise keyed.{table}.memory"
            )

    def _found(self, client: Seat, cells: np.ndarray, parcel_count: int, labels: dict[int, Label]) -> None:
        reading = self._readings[client]
        reading.cells = cells
        reading.parcel_count = parcel_count
        reading.sources.update(labels)
        self._answer_if_complete(client)

    def _arrived(self, client: Seat, contents: dict[int, bytes]) -> None:
        reading = self._readings[client]
        for parcel, content in contents.items():
            reading.sources[parcel] = content
            if len(content) > MAX_INLINE_BYTES:
                with suppress(OSError, MemoryError):  # Without a descriptor, it goes in the response itself.
                    _check_descriptor((copy := SharedFile()).file)
                    copy.map(len(content))[:] = np.frombuffer(content, np.uint8)
                    reading.copies.append(copy)
                    reading.sources[parcel] = Label.of(copy.file)
        self._answer_if_complete(client)

    def _answer_if_complete(self, client: Seat) -> None:
        reading = self._readings[client]
        if reading.cells is not None and len(reading.sources) == reading.parcel_count:
            self._answer(client, (reading.cells, reading.sources))

    # On a parcel's holder

    def _send(self, client: Seat, parcels: list[int]) -> None:
        """The first owner sends this before any `_drop` of these parcels, and messages keep their order."""
        contents = {}
        for parcel in parcels:
            content, _, size = self._held[parcel]
            contents[parcel] = content if isinstance(content, bytes) else os.pread(content.fileno(), size, 0)
        self._call(client.owner, "_arrived", client, contents)

    def _drop(self, parcel: int) -> None:
        content, table, size = self._held.pop(parcel)
        self._used[table] -= size
        if not isinstance(content, bytes):
            content.close()

    # On the first owner

    def _put(self, client: Seat, *entry: Any) -> None:
        self._free(client, self._index.enter(*entry))

    def _clear(self, client: Seat, table: str, ids: list[int]) -> None:
        self._free(client, self._index.remove(table, ids))

    def _free(self, client: Seat, parcels: list[int]) -> None:
        for parcel in parcels:
            self._call(parcel % len(self._nodes), "_drop", parcel)
        self._call(client.owner, "_answer", client, None)

    def _get(self, client: Seat, *request: Any) -> None:
        try:
            cells = self._index.find(*request)
        except KeyError as error:
            return self._call(client.owner, "_answer", client, error)
        parcels = np.unique(cells >> ROW_BITS).tolist()
        labels: dict[int, Label] = {}
        inline_parcels: defaultdict[int, list[int]] = defaultdict(list)  # by holder
        for parcel in parcels:
            holder = parcel % len(self._nodes)
            if (label := self._index.files[parcel]) is None:
                inline_parcels[holder].append(parcel)
            elif self._nodes[holder] == client.node:
                labels[parcel] = label
            else:
                self._call(holder, "_send", client, [parcel])
        for holder, held_parcels in inline_parcels.items():
            for start in range(0, len(held_parcels), INLINE_PARCELS_PER_MESSAGE):
                self._call(holder, "_send", client, held_parcels[start : start + INLINE_PARCELS_PER_MESSAGE])
        self._call(client.owner, "_found", client, cells, len(parcels), labels)
