"""A node's shared buffers for the newest weights. One process writes, any number read, and nobody waits.

Protocol. Each buffer has a sequence number, which is the version that it contains, or 0 during a write.

- The writer selects a buffer other than the current one, zeroes its sequence number, writes the bytes and
  the size, sets the sequence number, and then stores the version and the buffer's index in `current`. That
  one store is the commit: a writer that fails or is killed before it leaves the previous version.
- A reader loads `current`, uses the bytes, and then compares the sequence number with the version.
  A committed version is never written again, so equality proves that the bytes did not change.
- A reader that is slower than two writes would retry indefinitely. So `copy_newest` names one buffer as
  `reserved`, and renews a short lease while it makes progress. The writer then alternates between the other
  two buffers. The lease is a hint: it never makes the writer wait, and a race on it costs only a retry.
- A direct reader copies straight into its target, so it can repair a torn copy only from a version with the
  same layout, which the first LAYOUT_ID_BYTES of the content identify. Before it commits another layout, the
  writer names the current buffer as `retained`, and does not reuse it until no direct reader is left. Direct
  readers hold a shared file lock, which the writer only tests, and no new one starts meanwhile. A retained
  buffer takes precedence over a lease.

Files grow and never shrink, so that no reader faults on a page that it has mapped. Only `_Buffer` knows
where the bytes are stored.
"""

import fcntl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.locks import run_with_cleanup
from conduit_hpc.memory import host
from conduit_hpc.memory.shared import SharedFile, Word, words
from conduit_hpc.transport.bell import Bell
from conduit_hpc.transport.fence import fence_memory

BUFFER_COUNT = 3  # the current version, the one being written, and one that a slow reader may reserve
COPY_CHUNK_BYTES = 8 << 20  # between two renewals of a lease
LEASE_NANOSECONDS = 100_000_000
LAYOUT_ID_BYTES = 8


class VersionView(NamedTuple):
    """One version in shared memory. What was read from `content` is valid if `is_intact()` afterwards."""

    version: int
    content: NDArray[np.uint8]
    is_intact: Callable[[], bool]


class _Buffer:
    """A sequence number and a size in the first page of a shared file, and the bytes after it."""

    def __init__(self, path: str | None) -> None:
        self._file = SharedFile(path)
        self.path = self._file.path
        self._mapping = self._file.map(host.PAGE)
        self.sequence_number, self.size = words(self._mapping, 2)

    def map_content(self, size: int) -> NDArray[np.uint8]:
        mapping = self._mapping
        if len(mapping) < host.PAGE + size:
            self._mapping = mapping = self._file.map(host.PAGE + size)
        return mapping[host.PAGE : host.PAGE + size]

    def get_layout_id(self) -> bytes:
        return self.map_content(LAYOUT_ID_BYTES).tobytes()

    def has_version(self, version: int) -> bool:
        fence_memory()
        return self.sequence_number.get() == version


class WeightBuffers:
    def __init__(self, paths: Sequence[str] | None = None) -> None:
        """A node's first owner creates the buffers, and other processes open them by their `paths`."""
        all_paths: Sequence[str | None] = list(paths) if paths else [None] * (1 + BUFFER_COUNT)
        control_path, *buffer_paths = all_paths
        self._control_file = SharedFile(control_path)
        self._buffers = [_Buffer(path) for path in buffer_paths]
        self.paths = [self._control_file.path, *(buffer.path for buffer in self._buffers)]
        control = self._control_file.map(host.PAGE)
        # These three contain `version * BUFFER_COUNT + buffer index`.
        self._current = Word(control, 0)
        self._reserved = Word(control, 1)
        self._retained = Word(control, 2)  # or 0
        self._lease_deadline = Word(control, 3)  # in monotonic nanoseconds
        self._announced_version = Word(control, 4)
        self.commit_bell = Bell(control, 5)
        self._write_index = 0

    def get_version(self) -> int:
        """Return the newest version on this node, or 0 if there is none."""
        return self._current.get() // BUFFER_COUNT

    def get_published_version(self) -> int:
        """Return the newest version on any node, as of the owners' last round."""
        return max(self.get_version(), self._announced_version.get())

    def announce_version(self, version: int) -> None:
        """Record a version that another node has. Its bytes may not have arrived."""
        self._announced_version.set(version)

    def begin_write(self, size: int) -> NDArray[np.uint8]:
        """Return `size` bytes to fill before `commit_write`. A write that is abandoned needs no cleanup."""
        excluded_indices = {self._current.get() % BUFFER_COUNT}
        self._release_retained_buffer()
        if retained := self._retained.get():
            excluded_indices.add(retained % BUFFER_COUNT)
        elif self._is_lease_active():
            excluded_indices.add(self._reserved.get() % BUFFER_COUNT)
        self._write_index = min(
            set(range(BUFFER_COUNT)) - excluded_indices,
            key=lambda index: self._buffers[index].sequence_number.get(),
        )
        buffer = self._buffers[self._write_index]
        content = buffer.map_content(size)  # Before the size is stored, so that no reader grows the file.
        buffer.sequence_number.set(0)
        fence_memory()
        buffer.size.set(size)
        return content

    def commit_write(self, version: int) -> None:
        """`version` must be greater than `get_version()`."""
        fence_memory()
        buffer, current = self._buffers[self._write_index], self._current.get()
        has_new_layout = buffer.get_layout_id() != self._buffers[current % BUFFER_COUNT].get_layout_id()
        if has_new_layout and not self._retained.get():
            self._retained.set(current)
        buffer.sequence_number.set(version)
        self._current.set(version * BUFFER_COUNT + self._write_index)
        self._release_retained_buffer()
        self.commit_bell.ring()

    def _release_retained_buffer(self) -> None:
        if not self._retained.get():
            return
        # This process may be a direct reader too, so the lock needs a file description of its own.
        with suppress(OSError), open(self.paths[0], "rb", buffering=0) as file:

            def release_if_unlocked() -> None:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._retained.set(0)

            run_with_cleanup(release_if_unlocked, partial(fcntl.flock, file, fcntl.LOCK_UN))

    def view_newest(self) -> VersionView:
        return self._view(self._current.get())

    def read_directly(self, read_view: Callable[[VersionView], int]) -> int:
        """Return `read_view` of the newest version, or 0 if the caller must use `copy_newest` instead."""

        def lock_and_read() -> int:
            try:
                fcntl.flock(self._control_file.file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return 0
            view = self.view_newest()
            return 0 if self._retained.get() else read_view(view)

        return run_with_cleanup(lock_and_read, self._control_file.release)

    def copy_same_layout(self) -> tuple[int, NDArray[np.uint8]]:
        """Within `read_directly`, copy a version that has the view's layout and is no older than the view."""
        if not self._retained.get():
            newest = self.copy_newest()
            if not self._retained.get():
                return newest
        view = self._view(self._retained.get())
        return view.version, view.content.copy()

    def copy_newest(
        self, allocate: Callable[[int], NDArray[np.uint8]] = host.empty
    ) -> tuple[int, NDArray[np.uint8]]:
        """Return a version that is no older than the newest at the call, and a private copy of its bytes."""
        min_version = self.get_version()
        copy = allocate(0)
        while True:
            reference = self._reserve_buffer(min_version)
            view = self._view(reference)
            if len(copy) != len(view.content):
                copy = allocate(len(view.content))
            if self._copy_chunks(reference, view, copy):
                return view.version, copy

    def _view(self, reference: int) -> VersionView:
        version, index = divmod(reference, BUFFER_COUNT)
        buffer = self._buffers[index]
        return VersionView(
            version=version,
            content=buffer.map_content(buffer.size.get()),
            is_intact=partial(buffer.has_version, version),
        )

    def _is_lease_active(self) -> bool:
        return time.monotonic_ns() < self._lease_deadline.get()

    def _reserve_buffer(self, min_version: int) -> int:
        """Return the reference to copy from.

        Readers that began after a reservation was superseded do not renew it. It therefore expires, and the
        next reservation is recent enough for all of them.
        """
        reserved = self._reserved.get()
        if self._is_lease_active() and self._view(reserved).is_intact():
            return reserved if reserved // BUFFER_COUNT >= min_version else self._current.get()
        current = self._current.get()
        self._reserved.set(current)
        return current

    def _copy_chunks(self, reference: int, view: VersionView, copy: NDArray[np.uint8]) -> bool:
        """Return False as soon as the writer has reused the buffer."""
        for start in range(0, len(copy), COPY_CHUNK_BYTES):
            if self._reserved.get() == reference:
                self._lease_deadline.set(time.monotonic_ns() + LEASE_NANOSECONDS)
            copy[start : start + COPY_CHUNK_BYTES] = view.content[start : start + COPY_CHUNK_BYTES]
            if not view.is_intact():
                return False
        return view.is_intact()
