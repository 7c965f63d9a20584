"""A versioned buffer for the requests and responses between one client and its owner."""

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.host import PAGE
from conduit_hpc.memory.shared import SharedFile, words
from conduit_hpc.transport.fence import fence_memory


class Noticeboard:
    """A version and a size in the first page of a shared file, and any number of bytes after it.

    There is no lock. A writer stores the bytes and then the version, which is the commit. Either the two
    processes take turns, or the writer calls `withdraw_version` first and the reader checks the version
    from `read`.
    """

    def __init__(self, path: str | None = None) -> None:
        self._file = SharedFile(path)
        self.path = self._file.path
        self._mapping = self._file.map(PAGE)
        self.version, self._size = words(self._mapping, 2)

    def withdraw_version(self) -> int:
        """Invalidate the content by negating the version. Return a version that has not been used."""
        version = abs(self.version.get())
        self.version.set(-version)
        fence_memory()
        return version + 1

    def begin_write(self, size: int) -> NDArray[np.uint8]:
        """Return `size` bytes to fill before `commit_write`."""
        content = self._map_content(size)
        self._size.set(size)
        return content

    def commit_write(self, version: int) -> None:
        fence_memory()
        self.version.set(version)

    def post(self, version: int, content: bytes) -> None:
        self.begin_write(len(content))[:] = np.frombuffer(content, np.uint8)
        self.commit_write(version)

    def read(self) -> tuple[int, NDArray[np.uint8]]:
        """Return the version and a private copy. The version is not positive if it has been withdrawn."""
        version = self.version.get()
        content = self._map_content(self._size.get()).copy()
        fence_memory()
        return (version if self.version.get() == version else 0), content

    def _map_content(self, size: int) -> NDArray[np.uint8]:
        if len(self._mapping) < PAGE + size:
            self._mapping = self._file.map(PAGE + size)
        return self._mapping[PAGE : PAGE + size]
