"""A contender's process: it holds one buffer, times it on request, and sleeps in between.

Peers run this in their own environments, so it may import only NumPy and the standard library.
"""

import gc
import json
import os
import pkgutil
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from perf.buffer import Buffer, Setup, UnsupportedError
from perf.operations import OPERATIONS
from perf.timing import settle
from perf.workloads import Workload


class Worker:
    buffer: Buffer

    def __init__(self, make: Callable[[Setup], Buffer]) -> None:
        self.make = make

    def pid(self) -> int:
        return os.getpid()

    def open(self, workload: dict[str, Any], fill: bool = True, **settings: Any) -> int:
        """Replace the buffer, and return the new one's capacity."""
        self.close()
        fields = {name: (tuple(shape), dtype) for name, (shape, dtype) in workload["fields"].items()}
        self.buffer = self.make(Setup(Workload(**workload | {"fields": fields}), **settings))
        if fill:
            self.buffer.fill()
        return self.buffer.capacity

    def measure(self, operation: str, seconds: float) -> dict[str, float]:
        return asdict(OPERATIONS[operation](self.buffer, seconds))

    def close(self) -> None:
        if hasattr(self, "buffer"):
            self.buffer.close()
            del self.buffer
            gc.collect()

    def serve(self, address: str) -> None:
        """Answer calls, a line of JSON each, until the harness hangs up. Unsupported ones return null."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            for line in connection.makefile():
                method, arguments = json.loads(line)
                try:
                    result = getattr(self, method)(**arguments)
                except UnsupportedError:
                    result = None
                settle()
                connection.sendall(f"{json.dumps(result)}\n".encode())
        self.close()


if __name__ == "__main__":
    buffer_class, address = sys.argv[1:]
    Worker(pkgutil.resolve_name(buffer_class)).serve(address)
