"""SRL's sample stream and buffer, on a queue. It has no plug-in point, so we rebind its factories."""

import importlib
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import conduit_hpc as conduit
from conduit_hpc.serving import Address
from conduit_hpc.table.schema import mapped

TABLE, STREAM = "samples", "_stream"
vars(np).setdefault("bool8", np.bool_)  # SRL uses this name, which NumPy 2 has dropped.


def _columns(sample: Any) -> dict[str, Any]:
    """Without what is None, and with text as its bytes. A sample's own `items` takes longer than all else."""
    columns, values = dict[str, Any](), vars(sample)
    for name in sample._fields:
        if (value := values[name]) is None:
            continue
        if hasattr(value, "_fields"):
            if inner := _columns(value):
                columns[name] = inner
        else:
            is_text = value.dtype.kind in "US"
            columns[name] = np.ascontiguousarray(value)[..., None].view(np.uint8) if is_text else value
    return columns


def _maker(dtypes: Any) -> Callable[[Any], Any]:
    """A function from a batch's columns to what SRL's own buffer makes."""
    if not isinstance(dtypes, dict):
        return (
            (lambda column: column.numpy().view(dtypes)[..., 0]) if dtypes[1] in "US" else torch.Tensor.numpy
        )
    kind = importlib.import_module("base.namedarray").NamedArray
    blank = vars(kind(**dict.fromkeys(dtypes)))
    makers = {name: _maker(its) for name, its in dtypes.items() if its is not None}

    def make(columns: Any) -> Any:
        named = object.__new__(kind)  # Its constructor sets each of some twenty fields through Python.
        vars(named).update(blank, **{name: its(columns.get(name, {})) for name, its in makers.items()})
        return named

    return make


def time_major(batch: Any) -> Any:
    """The table's transform, so that the owner does it."""
    return mapped(lambda column: column.transpose(0, 1).contiguous(), batch)


def job(
    example: Any, batch_size: int, *, actors: int = 1, trainers: int = 1, batches: int = 16
) -> dict[str, Any]:
    """What `conduit.serve` needs for samples like this one, with a queue of so many batches."""
    sample = example.to_dict()
    fields = mapped(
        lambda column: {"shape": list(column.shape), "dtype": column.dtype.name}, _columns(example)
    )
    table = {
        "capacity": batches * batch_size * trainers,
        "batch_size": batch_size,
        "sampler": "fifo",
        "fields": fields | {STREAM: {"shape": [1], "dtype": "int64"}},
    }
    return {
        "output": "runs/srl",
        "actors": {"count": actors},
        "learners": {"count": trainers, "device": "cpu"},
        "tables": {TABLE: table | {"transform": f"{__name__}:time_major"}},
        "params": {"dtypes": mapped(lambda column: None if column is None else column.dtype.str, sample)},
    }


class _End:
    def init_monitor(self, monitor: Any) -> None:
        """The owners keep the counts."""

    def close(self) -> None:
        """The seat is free once this object is gone."""


class Producer(_End):
    def __init__(self, address: Address, spec: Any, *_: Any, **__: Any) -> None:
        self._stream = np.array([zlib.crc32(getattr(spec, "stream_name", spec).encode())])
        self._table = conduit.connect(address, "actor").table(TABLE)

    def post(self, sample: Any) -> None:
        self._table.add(_columns(sample) | {STREAM: self._stream})

    def flush(self) -> None:
        """A sample is on its way as soon as it is posted."""


class Consumer(_End):
    def __init__(self, *_: Any, **__: Any) -> None:
        self._counted = 0

    def consume_to(self, buffer: "Buffer", max_iter: int = 0) -> int:
        """The owners fill the buffer, so it only counts this trainer's share of what has come."""
        before, self._counted = self._counted, buffer.arrived()
        return self._counted - before


class Buffer:
    """It hands out each batch `reuses` times in a row, oldest first."""

    def __init__(
        self, address: Address, name: str = "priority_queue", *, reuses: int = 1, **options: Any
    ) -> None:
        if name not in ("priority_queue", "simple_queue"):
            raise ValueError(f"conduit_hpc does not support SRL's {name}")
        self._plane = conduit.connect(address, "learner")
        self._table, self._reuses, self._entry = self._plane.table(TABLE), reuses, None
        if options.get("batch_size", self._table.batch_size) != self._table.batch_size:
            raise ValueError(
                f"the buffer's batch_size is {options['batch_size']}, and the job's {self._table.batch_size}"
            )
        self._streams: set[int] = set()
        self._make_sample = _maker(self._plane.params["dtypes"])
        self._new_entry = importlib.import_module("base.buffer").ReplayEntry

    def arrived(self) -> int:
        return self._table.inserted // self._plane.size

    def qsize(self) -> int:
        return len(self._table) // (self._plane.size * (self._table.batch_size or 1)) + (
            self._entry is not None
        )

    def empty(self) -> bool:
        try:
            return self._next(0) is None
        except (TimeoutError, EOFError):
            return True

    def get(self) -> Any:
        entry = self._next(None)
        entry.reuses, entry.reuses_left = entry.reuses + 1, entry.reuses_left - 1
        self._entry = entry if entry.reuses_left else None
        return entry

    def _next(self, timeout: float | None) -> Any:
        if self._entry is None:
            batch = self._table.sample(timeout=timeout)
            self._streams.update(*batch[STREAM].tolist())
            if len(self._streams) > 1:
                raise RuntimeError("samples of several streams have met in one queue: serve a job for each")
            sample = self._make_sample(batch)
            self._entry = self._new_entry(reuses_left=self._reuses, receive_time=time.time(), sample=sample)
        return self._entry


def install(address: Address) -> None:
    """Call it in each worker process, before the worker is configured."""
    streams: Any = importlib.import_module("distributed.system.sample_stream")
    buffers: Any = importlib.import_module("base.buffer")
    streams.make_producer, streams.make_consumer = partial(Producer, address), Consumer
    buffers.make_buffer = partial(Buffer, address)
