"""The ring in which one client sends short messages to its owner."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.shared import Word, words
from conduit_hpc.transport.errors import CorruptChannelError

CAPACITY = 1 << 20
MAX_MESSAGE = CAPACITY // 4
KEYED, LOG = -2, -1  # Any other topic is the index of a table, and its message a priority update.

_HEADER = struct.Struct("qq")  # topic, size


class Mailbox:
    # A message that starts near the end runs on past it, so that none is ever cut in two.
    SIZES = (2 * Word.SIZE, CAPACITY + _HEADER.size + MAX_MESSAGE)

    def __init__(self, regions: Sequence[NDArray[np.uint8]]) -> None:
        self._head, self._tail = words(regions[0], 2)
        self._bytes = regions[1].data
        self._position = self._tail.get()  # the owner's

    def has_room(self) -> bool:
        return self._head.get() - self._tail.get() <= CAPACITY - _HEADER.size - MAX_MESSAGE

    def send(self, topic: int, message: bytes) -> None:
        """The store to `head` commits the message. An exception before it leaves the ring unchanged."""
        head = self._head.get()
        at = head % CAPACITY
        _HEADER.pack_into(self._bytes, at, topic, len(message))
        self._bytes[at + _HEADER.size : at + _HEADER.size + len(message)] = message
        self._head.set(head + _HEADER.size + len(message))

    def receive(self) -> Iterator[tuple[int, bytearray]]:
        head = self._head.get()
        while self._position != head:
            at = self._position % CAPACITY
            topic, size = _HEADER.unpack_from(self._bytes, at)
            if not (0 <= size <= MAX_MESSAGE and _HEADER.size + size <= head - self._position <= CAPACITY):
                raise CorruptChannelError(
                    f"a message ring has head={head:,}, tail={self._position:,} "
                    f"and a message of {size:,} bytes"
                )
            message = bytearray(self._bytes[at + _HEADER.size : at + _HEADER.size + size])
            self._position += _HEADER.size + size
            self._tail.set(self._position)
            yield topic, message
