"""Relays the stderr of mpiexec, which ends or stalls a job when a write fails or blocks.

It runs as a script, with nothing but the standard library, until its input ends and its queue is empty.
"""

import os
import queue
import select
import signal
import threading
from contextlib import suppress

CHUNK_BYTES = 4096
MAX_QUEUED_CHUNKS = 4096
# A slow reader gets every byte. Only one that accepts nothing for this long, with the queue full, loses some.
STALL_TIMEOUT_SECONDS = 2.0


def read_chunks(chunks: queue.Queue[bytes]) -> None:
    timeout = STALL_TIMEOUT_SECONDS
    while chunk := os.read(0, CHUNK_BYTES):
        try:
            chunks.put(chunk, timeout=timeout)
            timeout = STALL_TIMEOUT_SECONDS
        except queue.Full:
            timeout = 0
    chunks.put(b"")


def write_chunks(chunks: queue.Queue[bytes]) -> None:
    while chunk := chunks.get():
        with suppress(OSError):
            while chunk:
                select.select([], [2], [])  # Another process may have made the descriptor nonblocking.
                chunk = chunk[os.write(2, chunk) :]


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Slurm signals every process, and the job then saves.
        signal.signal(number, signal.SIG_IGN)
    queued_chunks: queue.Queue[bytes] = queue.Queue(MAX_QUEUED_CHUNKS)
    threading.Thread(target=read_chunks, args=(queued_chunks,), daemon=True).start()
    write_chunks(queued_chunks)
