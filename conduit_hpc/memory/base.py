"""What host and device memory have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]

# A gather is an int64 matrix of "copies", with a line for each field and these columns. It may come with
# a "script", whose lines have one word for each row gathered.
SOURCE, SOURCE_STRIDE, TARGET, TARGET_STRIDE, SIZE, LIST, REPEAT = range(7)
COPY_WORDS = 7
# A row has REPEAT items of SIZE bytes, and LIST says where they are:
#   IN_ORDER    at SOURCE, one after the other
#   INLINE      in the script itself, from its line SOURCE on
#   0, 1, ...   SOURCE bytes into the records of SOURCE_STRIDE bytes whose addresses the script lists from
#               that line on. The address 0 stands for zeros.
IN_ORDER, INLINE = -1, -2
NO_SCRIPT: Int64s = np.empty(0, np.int64)


def copy_of(
    size: int, source: int, source_stride: int, target: int = 0, listed: int = IN_ORDER, repeat: int = 1
) -> list[int]:
    """A line of copies whose target is contiguous."""
    return [source, source_stride, target, size, size, listed, repeat]


def aligned(size: int, alignment: int = 64) -> int:
    return -(-size // alignment) * alignment


@dataclass(frozen=True, eq=False)
class Block:
    """A plain allocation, outside the torch and CuPy pools. It lives as long as `owner` does."""

    address: int
    size: int
    on_device: bool
    owner: Any

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Block":
        return cls(array.ctypes.data, array.nbytes, False, array)


class Memory(Protocol):
    """Allocates on one device and moves bytes there. A GPU's moves are queued on torch's current stream."""

    device: torch.device
    on_device: bool

    def available(self) -> int:
        """The bytes that can still be allocated."""

    def get_free_bytes(self) -> int:
        """As `available`, but without first emptying torch's cache, which would synchronize."""

    def check_not_capturing(self) -> None:
        """Raise RuntimeError while the current stream captures a CUDA graph."""

    def allocate(self, size: int) -> Block: ...

    def reach(self, block: Block) -> int:
        """The address at which this memory's gather sees `block`. A GPU pins a host block to see it."""

    def tensor(self, block: Block) -> torch.Tensor:
        """The bytes of one of this memory's own blocks."""

    def gather(self, copies: Int64s, count: int, script: Int64s = NO_SCRIPT, target_row: int = 0) -> None:
        """For every copy, moves `count` rows to consecutive target rows from `target_row` on."""

    def move(self, spans: Int64s) -> None:
        """For every (source, size, target, room), copies `size` bytes and zeroes the room's rest."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copies contiguous bytes. Either end may be host memory."""

    def synchronize(self) -> None:
        """Waits for the moves queued so far."""
