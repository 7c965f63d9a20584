"""GPU memory, on CUDA and ROCm alike."""

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import starmap

import numpy as np
import torch

from conduit_hpc.memory import device_launch
from conduit_hpc.memory.base import NO_SCRIPT, Block, Int64s
from conduit_hpc.memory.device_launch import LAUNCH_WORDS, MAX_FIELDS, THREADS
from conduit_hpc.memory.host import address_of

try:
    import cupy
    from cupy.cuda import driver, runtime
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "GPU memory needs CuPy: install conduit_hpc's cuda12, cuda13 or rocm7 extra, or use device: cpu"
    ) from error

_PORTABLE_AND_MAPPED = 3
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a tensor's shape, strides and dtype

# What torch.compile's own code calls. The public ways take several times as long.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_stream = torch._C._cuda_getCurrentRawStream


class DeviceMemory:
    """One GPU's memory. Its moves take effect in the order of the calls, whatever their streams.

    It is not thread-safe.
    """

    on_device = True

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._index = index
        # CuPy's guard would open a context on the GPU that it returns to. Torch's does not.
        self._on_gpu = partial(torch.cuda.device, index)
        self.stream = torch.cuda.current_stream(index)
        self._raw_stream = self.stream.cuda_stream
        self._launch = np.zeros(LAUNCH_WORDS, np.int64)
        self._arguments = np.array([address_of(self._launch)])  # The driver copies what they point to.
        self._at_arguments = address_of(self._arguments)
        self._pinned: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()
        self._uploads = self.allocate(1 << 16)
        with self._on_gpu():
            self._gather, self._move = (
                cupy.RawKernel(device_launch.source(), name).kernel for name in ("gather", "move")
            )

    def available(self) -> int:
        torch.cuda.empty_cache()
        return self.get_free_bytes()

    def get_free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]

    def check_not_capturing(self) -> None:
        # The default stream, whose handle is 0, never captures.
        if _current_stream(self._index) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a table's calls cannot be captured in a CUDA graph: the host chooses the rows and slots, so "
                "every replay would use the same ones. Make the call outside the graph, and copy the batch "
                "into the graph's input tensors"
            )

    def allocate(self, size: int) -> Block:
        with self._on_gpu():
            allocation = cupy.cuda.Memory(max(size, 1))
        return Block(allocation.ptr, size, True, allocation)

    def export(self, block: Block) -> bytes:
        """A handle with which another process on this node can `open` the block."""
        with self._on_gpu():
            return bytes(runtime.ipcGetMemHandle(block.address))

    def open(self, handle: bytes, size: int) -> Block:
        try:
            with self._on_gpu():
                return Block(runtime.ipcOpenMemHandle(handle), size, True, None)
        except runtime.CUDARuntimeError as error:
            raise RuntimeError(
                f"a learner cannot open its owner's GPU memory ({error}). All ranks of a node must see the "
                "same GPUs: under Slurm, ask for --gpus-per-node with --gpu-bind=none"
            ) from None

    def close(self, block: Block) -> None:
        self.synchronize()
        with self._on_gpu():
            runtime.ipcCloseMemHandle(block.address)

    def reach(self, block: Block) -> int:
        if block.on_device:
            return block.address
        if block not in self._pinned:
            cudart = torch.cuda.cudart()  # CuPy's hostRegister is a stub on ROCm.
            with self._on_gpu():
                torch.cuda.check_error(
                    cudart.cudaHostRegister(block.address, block.size, _PORTABLE_AND_MAPPED)
                )
                self._pinned[block] = runtime.pointerGetAttributes(block.address).devicePointer
            weakref.finalize(block, cudart.cudaHostUnregister, block.address).atexit = False
        return self._pinned[block]

    def tensor(self, block: Block) -> torch.Tensor:
        with self._on_gpu():
            return torch.from_dlpack(
                cupy.ndarray(block.size, np.uint8, cupy.cuda.MemoryPointer(block.owner, 0))
            )

    def empty(self, forms: Sequence[Form]) -> list[torch.Tensor]:
        """New tensors, from torch's allocator."""
        if runtime.getDevice() != self._index:
            with self._on_gpu():
                return self.empty(forms)
        return list(starmap(_empty, forms))

    def gather(self, copies: Int64s, count: int, script: Int64s = NO_SCRIPT, target_row: int = 0) -> None:
        if runtime.getDevice() != self._index:
            with self._on_gpu():
                return self.gather(copies, count, script, target_row)
        address = 0 if device_launch.is_short(script, count) else self._upload(script)
        for first in range(0, len(copies), MAX_FIELDS):
            if blocks := device_launch.describe(
                self._launch, copies, first, count, script, address, target_row
            ):
                self._start(self._gather, blocks, self._at_arguments)

    def move(self, spans: Int64s) -> None:
        if len(spans):
            parts = device_launch.parts_of(spans)
            with self._on_gpu():
                values = np.array([self._upload(spans), parts])
                arguments = address_of(values) + np.array([0, 8])
                self._start(self._move, len(spans) * parts, address_of(arguments))

    def _start(self, kernel: "cupy.cuda.Function", blocks: int, arguments: int) -> None:
        runtime.setDevice(self._index)  # The driver needs a context, which a new thread lacks.
        driver.launchKernel(kernel.ptr, blocks, 1, 1, THREADS, 1, 1, 0, self._follow_stream(), arguments, 0)

    def _upload(self, words: Int64s) -> int:
        """One block serves every launch, since launches take effect in order."""
        if words.nbytes > self._uploads.size:
            self.synchronize()
            self._uploads = self.allocate(2 * words.nbytes)
        self.copy(self._uploads.address, address_of(words), words.nbytes)
        return self._uploads.address

    def copy(self, target: int, source: int, size: int) -> None:
        """A host source that is not pinned may be reused as soon as this returns."""
        if runtime.getDevice() != self._index:
            with self._on_gpu():
                return self.copy(target, source, size)
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._follow_stream())

    def synchronize(self) -> None:
        self.stream.synchronize()

    def _follow_stream(self) -> int:
        """Torch's current stream, made to wait for our earlier moves if they ran on another."""
        raw_stream = _current_stream(self._index)
        if raw_stream:
            self.check_not_capturing()
        if raw_stream != self._raw_stream:
            stream = torch.cuda.current_stream(self._index)
            stream.wait_stream(self.stream)
            self._raw_stream = -1  # No handle matches it, in case an interrupt separates the next two stores.
            self.stream = stream
            self._raw_stream = raw_stream
        return self._raw_stream
