"""TorchRL's `TensorDictReplayBuffer`, on a `Table`."""

import contextlib
import threading
from collections.abc import Iterator
from operator import setitem
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.data import (
    RandomSampler,
    RoundRobinWriter,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)
from torchrl.data.replay_buffers.storages import _collate_id
from torchrl.data.replay_buffers.utils import pin_memory_output
from torchrl.envs import Transform

from conduit_hpc.integrations.torchrl.sampler import TableSampler, reduce_priorities
from conduit_hpc.integrations.torchrl.storage import SHARING_ERROR, TableStorage, check_tensordict, is_key
from conduit_hpc.integrations.torchrl.structure import Node, Structure
from conduit_hpc.table.rules import Prioritized, Sampler, Uniform
from conduit_hpc.table.table import Table

_TABLE_OPTIONS = ("fields", "limiter", "view", "max_staleness", "device", "seed", "reserve", "load")
_SAMPLERS_WITHOUT_HOOKS = (RandomSampler, SamplerWithoutReplacement, TableSampler)  # which ignore writes
_TABLE_STATE_FILE = "table_state.pt"


class ReplayBuffer(TensorDictReplayBuffer):
    """Takes the arguments of `Table` and of `TensorDictReplayBuffer`. `capacity` replaces `storage`.

    TorchRL's samplers choose indices, and the table gathers those rows. With a table's sampler other
    than `Uniform`, a limiter, a staleness bound or a transform function, the table chooses too.
    """

    def __init__(
        self, capacity: int, *, priority_key: str = "td_error", ndim: int = 1, **options: Any
    ) -> None:
        if "storage" in options:
            raise TypeError("the table is the storage: pass its max_size as capacity, with device and ndim")
        table_options = _take_table_options(options)
        storage = TableStorage(capacity, ndim, table_options)
        seed = table_options.get("seed")
        if seed is not None and options.get("generator") is not None:
            raise TypeError("pass either seed or generator, not both")
        if _needs_table_sampler(table_options):
            _check_table_sampler_options(ndim, options)
            options["sampler"] = TableSampler(has_seed=seed is not None)
        elif seed is not None:
            # TorchRL's samplers, other than its default, make their indices on the storage's device.
            device = "cpu" if options.get("sampler") is None else storage.device
            options["generator"] = torch.Generator(device).manual_seed(seed % 2**64)
        self._has_round_robin_writer = _is_round_robin(options.get("writer"))
        if options.get("writer") is None:
            options["writer"] = TensorDictRoundRobinWriter(compilable=True)  # which has no shared memory
        self._append_lock = threading.Lock()
        self._table_storage = storage
        super().__init__(priority_key=priority_key, storage=storage, **options)
        if storage.initialized:  # by `load`
            self.writer.load_state_dict(
                {"_cursor": storage.columns.ring.cursor, "_write_count": len(storage)}
            )

    @property
    def table(self) -> Table:
        return self._table_storage.columns.table

    def share(self, shared: bool = True) -> Any:
        if shared:
            raise TypeError(SHARING_ERROR)
        return super().share(False)

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        raise TypeError("the table is the storage, and cannot be replaced")

    def set_writer(self, writer: Any) -> Any:
        if isinstance(self.sampler, TableSampler):
            _check_table_sampler_options(1, {"writer": writer})
        self._has_round_robin_writer = _is_round_robin(writer)
        return super().set_writer(writer)

    def set_sampler(self, sampler: Any) -> Any:
        if isinstance(self.sampler, TableSampler) or isinstance(sampler, Sampler):
            raise TypeError("a table's own sampler and limiter cannot be changed: create another buffer")
        return super().set_sampler(sampler)

    # Writing

    def add(self, data: TensorDictBase) -> Any:
        check_tensordict(data)
        if not self._can_append() or not isinstance(data, TensorDictBase):
            return super().add(data)
        return self._append(data, is_one_row=True, update_priority=True)

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Any:
        if not self._can_append() or not isinstance(tensordicts, TensorDictBase):
            return super().extend(tensordicts, update_priority=update_priority)
        return self._append(tensordicts, is_one_row=False, update_priority=update_priority is not False)

    def _can_append(self) -> bool:
        """Whether a write can bypass TorchRL's writer, whose overhead is several times the table's cost."""
        if not self._initialized:
            self._init()
        storage = self._storage
        return type(self._sampler) is TableSampler or (
            self._has_round_robin_writer
            and self._consume_after_n_samples is None
            and storage.ndim == 1
            and len(storage._attached_entities) == 1  # TorchRL's writer notifies other buffers too.
            and self._writer._cursor == storage.columns.ring.cursor
        )

    def _append(self, data: TensorDictBase, is_one_row: bool, update_priority: bool) -> Any:
        if len(self._transform) and (data := self._transform.inv(data)) is None:
            return torch.zeros((0, 1), dtype=torch.long)
        if not is_one_row and not data.batch_size:
            raise ValueError("extend needs a TensorDict with a batch size: use add for one row")
        storage = self._storage
        columns = storage.columns
        rows = self._transpose(data) if self._dim_extend and not is_one_row else data
        row_count = 1 if is_one_row else rows.batch_size[0]
        priorities = None
        if update_priority and isinstance(columns.table.sampler, Prioritized):
            priorities = rows.get(self.priority_key, None)
        if priorities is not None:
            priorities = reduce_priorities(priorities, row_count)
        sampler = self._sampler
        has_hooks = type(sampler) not in _SAMPLERS_WITHOUT_HOOKS
        # A write that waits for a reader must not hold the lock that readers take.
        with self._append_lock if columns.may_wait else self._replay_lock:
            if columns.may_wait:
                sampler.prepare_write(storage, row_count)
            start = columns.ring.cursor
            storage.append(rows, None if is_one_row else row_count, priorities)
            self._writer._cursor = (start + row_count) % storage.max_size
            self._writer._write_count += row_count
            index = start if is_one_row else torch.arange(start, start + row_count, device=data.device)
            if start + row_count > storage.max_size:
                index %= storage.max_size
            if has_hooks:
                sampler.mark_update(index, storage=storage)
                (sampler.add if is_one_row else sampler.extend)(index)
        with self._readiness_condition:
            self._readiness_condition.notify_all()
        if has_hooks and update_priority and (priorities := rows.get(self.priority_key, None)) is not None:
            if not is_one_row:
                self.update_priority(index, priorities)
            else:
                indexed_row = rows.select(self.priority_key)
                self._set_index_in_td(indexed_row, index)
                self.update_tensordict_priority(indexed_row)
        return index

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        if not isinstance(self.sampler, TableSampler):
            super().update_tensordict_priority(data)
        elif (priorities := data.get(self.priority_key, None)) is not None:
            self._sampler.update_priority(data["index"], priorities, storage=self._storage)

    # TorchRL assigns through `self[:]`, which here is a copy.

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str) or (isinstance(index, tuple) and len(index) > 1):
            self._modify_rows(
                lambda data: setitem(self._transpose(data) if self.dim_extend else data, index, value)
            )
        else:
            super().__setitem__(index, value)

    def set_(self, key: Any, value: Any) -> "ReplayBuffer":
        return self._modify_rows(lambda data: data.set_(key, value))

    def set_at_(self, key: Any, value: Any, index: Any) -> "ReplayBuffer":
        return self._modify_rows(lambda data: data.set_at_(key, value, index))

    def update_(self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None) -> Any:
        return self._modify_rows(
            lambda data: data.update_(input_dict_or_td, clone, keys_to_update=keys_to_update)
        )

    def _modify_rows(self, modify: Any) -> "ReplayBuffer":
        with self._replay_lock:
            data = self.storage[0:]
            modify(data)
            self._storage[: len(data)] = data
        return self

    # Reading

    def __getitem__(self, index: Any) -> Any:
        if is_key(index) and not len(self.transform) and not self.dim_extend:
            with self._replay_lock:
                return self._storage[index]
        # The storage reads `[:]` lazily, and the caller needs a snapshot.
        return super().__getitem__(
            slice(0, None) if isinstance(index, slice) and index == slice(None) else index
        )

    def __iter__(self) -> Iterator[Any]:
        if not self._table_storage.columns.may_wait:
            return super().__iter__()
        return map(self._finish_sample, self.sampler.iterate_rows(self._storage))

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *args: Any, **options: Any
    ) -> Any:
        if args or options or not self._can_sample_directly(batch_size):
            return super().sample(batch_size, return_info, *args, **options)
        data, info = self._sample_directly(batch_size or self._batch_size)
        with self._readiness_condition:
            self._sample_call_count_value += 1
            self._sampled_item_count_value += len(info["index"])
        return (data, info) if return_info else data

    def _can_sample_directly(self, batch_size: int | None) -> bool:
        """Whether none of the options that TorchRL's `sample` handles is in use. It would double the time."""
        return (
            self._initialized
            and type(self._sampler) in _SAMPLERS_WITHOUT_HOOKS
            and self._has_round_robin_writer
            and self._storage.ndim == 1
            and not (self._prefetch or self._pin_memory or self._service_shutdown or len(self._transform))
            and self._sample_unit is None
            and self._collate_fn is _collate_id
            and bool(batch_size or self._batch_size)
            and (batch_size is None or self._batch_size in (None, batch_size))
        )

    def _sample_directly(self, batch_size: Any) -> tuple[Any, dict[str, Any]]:
        storage = self._storage
        with contextlib.nullcontext() if storage.columns.may_wait else self._replay_lock:
            if type(self._sampler) is TableSampler:
                return self._sampler.sample_rows(storage, batch_size)
            index = self._sampler.sample(storage, batch_size)[0]
            return storage.read_rows(index), {"index": index.to(storage.device)}

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        if not isinstance(self._sampler, TableSampler):
            return super()._sample(batch_size)
        data, info = self._sample_directly(batch_size)
        return self._finish_sample(data), info

    @pin_memory_output
    def _finish_sample(self, data: Any) -> Any:
        data = self._collate_fn(data)
        return self._transform(data) if len(self._transform) else data

    # Saving

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "table" not in state_dict:
            return super().load_state_dict(state_dict)
        # Version 0.1 saved only the table, the batch axes of a row and the write count.
        structure = Structure({(): Node(shape=tuple(state_dict["row_axes"]))})
        self.storage.load_state_dict(state_dict | {"structure": structure.get_state(), "inner_shape": ()})
        cursor = self._storage.columns.ring.cursor
        self._writer.load_state_dict({"_cursor": cursor, "_write_count": state_dict["write_count"]})
        self._batch_size = self.table.batch_size
        if self.table.sampler != Uniform() or self.table.limiter:
            self._sampler = TableSampler(has_seed=True)

    def dumps(self, path: Any) -> None:
        if not isinstance(self.sampler, TableSampler):
            return super().dumps(path)
        # TorchRL's format has no place for the table's priorities, queue order and counters.
        Path(path).mkdir(exist_ok=True)
        torch.save(self.state_dict(), Path(path, _TABLE_STATE_FILE))

    def loads(self, path: Any) -> None:
        if not isinstance(self.sampler, TableSampler):
            return super().loads(path)
        self.load_state_dict(torch.load(Path(path, _TABLE_STATE_FILE)))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_append_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_append_lock": threading.Lock()})


def _take_table_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the table's arguments from `options`. `sampler` and `transform` go by their types."""
    table_options = {name: options.pop(name) for name in _TABLE_OPTIONS if name in options}
    table_options["batch_size"] = options.get("batch_size")
    if isinstance(options.get("sampler"), Sampler):
        table_options["sampler"] = options.pop("sampler")
    transform = options.get("transform")
    takes_tensordict = isinstance(transform, Transform | TensorDictModuleBase)
    if transform is not None and not takes_tensordict and options.get("sampler") is None:
        table_options["transform"] = options.pop("transform")
    return table_options


def _needs_table_sampler(table_options: dict[str, Any]) -> bool:
    return table_options.get("sampler", Uniform()) != Uniform() or any(
        table_options.get(name) is not None for name in ("limiter", "view", "max_staleness", "transform")
    )


def _is_round_robin(writer: Any) -> bool:
    """Whether `writer` does no more than the table's ring. None is the default writer."""
    return writer is None or (
        type(writer) in (RoundRobinWriter, TensorDictRoundRobinWriter) and not writer.tracks_generations
    )


def _check_table_sampler_options(ndim: int, options: dict[str, Any]) -> None:
    names = ("sampler", "sample_unit", "consume_after_n_samples")
    conflicts = [name for name in names if options.get(name) is not None]
    if not _is_round_robin(options.get("writer")):
        conflicts.append("writer")
    if ndim > 1:
        conflicts.append(f"ndim={ndim}")
    if conflicts:
        raise TypeError(
            f"TorchRL's {', '.join(conflicts)} cannot be combined with the table's own sampler, limiter, "
            "max_staleness or transform function: use TorchRL's samplers and transforms instead"
        )
