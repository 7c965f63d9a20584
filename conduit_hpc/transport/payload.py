"""The buffer for a client's row request and its owner's response."""

import pickle
from typing import Any, BinaryIO


class PayloadBuffer:
    """Holds one object of any size, in the channel's file beyond the mapped part.

    Only the job's own processes can open that file. The lane's counters say whose turn it is to use it.
    """

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file = file
        self._offset = offset

    def store(self, payload: object) -> None:
        with open(self._file.fileno(), "wb", closefd=False) as stream:
            stream.seek(self._offset)
            pickle.dump(payload, stream, pickle.HIGHEST_PROTOCOL)

    def take(self) -> Any:
        """Return the stored object, and free its memory."""
        with open(self._file.fileno(), "rb", closefd=False) as stream:
            stream.seek(self._offset)
            payload = pickle.load(stream)
        self._file.truncate(self._offset)
        return payload
