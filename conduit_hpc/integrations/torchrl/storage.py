"""A TorchRL storage whose rows are in a `Table`, for TorchRL's samplers, writers and checkpointers."""

import math
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, unravel_key
from torchrl.data import LazyTensorStorage, Storage, TensorStorage

from conduit_hpc.integrations.ring import Positions
from conduit_hpc.integrations.torchrl.columns import Columns
from conduit_hpc.integrations.torchrl.structure import Leaves, Node, Structure
from conduit_hpc.table.checks import whole_number
from conduit_hpc.table.rules import Prioritized
from conduit_hpc.table.spec import MAX_CAPACITY
from conduit_hpc.table.table import Table

SHARING_ERROR = (
    "this ReplayBuffer is in the memory of one process, and cannot be shared with others: extend it with the "
    "batches that a multiprocess collector yields, or use a job"
)


class TableStorage(TensorStorage):
    """Replaces `LazyTensorStorage`. With `ndim` above 1, the first `ndim` axes are flattened into rows."""

    # The parent keeps these in shared memory, whose locks would slow down every write.
    _mutation_revision = 0
    _last_cursor_index: int | None = None

    def __init__(self, capacity: int, ndim: int, table_options: dict[str, Any]) -> None:
        self.ndim = whole_number("ndim", ndim)
        self.columns = Columns(Table(capacity, **table_options))
        self.structure = Structure()
        self.device = self.columns.table.device
        self.has_table_transform = table_options.get("transform") is not None
        self._table_options = table_options
        self._inner_shape: tuple[int, ...] | None = None if ndim > 1 else ()  # the axes 1 to ndim - 1
        self._last_cursor: Any = None
        Storage.__init__(self, capacity)

    @property
    def initialized(self) -> bool:
        return bool(self.structure.nodes or self.columns.table.inserted)

    def __len__(self) -> int:
        return len(self.columns.table)

    def __repr__(self) -> str:
        return f"TableStorage({self.columns.table!r})"

    # Writing

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """A writer's call, which may add rows."""
        data = torch.stack(data) if isinstance(data, list) else data
        if self._inner_shape is None:
            check_tensordict(data)
            self._fix_inner_shape(
                data.shape[: self.ndim - 1] if _is_scalar(cursor) else data.shape[1 : self.ndim]
            )
        self._write(self._find_positions(cursor, self.max_size), data, may_append=set_cursor)
        if set_cursor:
            self._set_last_cursor(cursor)

    def __setitem__(self, index: Any, data: Any) -> None:
        """Overwrite stored rows."""
        data = torch.stack(data) if isinstance(data, list) else data
        self._write(self._find_positions(index, self.columns.ring.filled_count), data, may_append=False)

    def _write(self, positions: Positions, data: Any, may_append: bool) -> None:
        if isinstance(data, dict):
            data = TensorDict(data, positions.shape)
        check_tensordict(data)
        row_shape = self._get_row_shape()
        if data.shape[: positions.ndim] != positions.shape or data.ndim < positions.ndim + len(row_shape):
            data = data.expand(*positions.shape, *row_shape)
        leaves, new_nodes = self.structure.split(data, positions.ndim)
        if positions.ndim != 1:
            leaves = {
                path: value.reshape(positions.size, *value.shape[positions.ndim :])
                for path, value in leaves.items()
            }
        positions = positions.ravel()
        next_positions = (self.columns.ring.cursor + np.arange(len(positions))) % self.max_size
        if may_append and np.array_equal(positions, next_positions):
            self.columns.append(leaves, len(positions))
        elif len(positions):
            self.columns.update(positions, leaves)
        self._finish_write(new_nodes, leaves)

    def append(self, data: TensorDictBase, row_count: int | None, priorities: Any) -> None:
        """Write at the table's cursor. Without a `row_count`, `data` is one row. Needs `ndim=1`."""
        leaves, new_nodes = self.structure.split(data, 0 if row_count is None else 1)
        if isinstance(self.columns.table.sampler, Prioritized):
            leaves.pop(("priority_weight",), None)  # of a sampled batch that is written again
        if self.columns.may_wait:  # A reader may get these rows before this call returns.
            self._finish_write(new_nodes, leaves)
        if row_count is None:
            self.columns.add_row(leaves, priorities)
        else:
            self.columns.append(leaves, row_count, priorities)
        self._finish_write(new_nodes, leaves)
        self._last_cursor = self._last_cursor_index = (self.columns.ring.cursor - 1) % self.max_size

    def _empty(self) -> None:
        self.columns.ring.clear()
        self._bump_mutation_revision()

    def _finish_write(self, new_nodes: dict[Any, Node], leaves: Leaves) -> None:
        if new_nodes:
            self.structure.add_nodes(new_nodes, leaves)
        self._mutation_revision += 1

    def _bump_mutation_revision(self) -> None:
        self._mutation_revision += 1

    def _set_last_cursor(self, cursor: Any) -> None:
        self._last_cursor = cursor
        steps = cursor[0] if isinstance(cursor, tuple) else cursor
        if isinstance(steps, slice):
            steps = range(self.max_size)[steps][-1:]
        steps = _to_numpy([] if steps is None else steps).ravel()
        self._last_cursor_index = int(steps[-1]) if steps.size else None

    def _fix_inner_shape(self, shape: tuple[int, ...]) -> None:
        """Round the capacity up to a multiple of the rows of one step."""
        self._inner_shape = tuple(shape)
        if remainder := -self.max_size % math.prod(shape):
            self.max_size += remainder
            self.columns = Columns(Table(self.max_size, **self._table_options))

    def _get_row_shape(self) -> tuple[int, ...]:
        return self.structure.nodes[()].shape if () in self.structure.nodes else ()

    # Reading

    def get(self, index: Any) -> Any:
        if not self.initialized:
            raise RuntimeError("cannot read from a buffer before its first write")
        if isinstance(index, slice) and index == slice(None) and self._can_read_lazily:
            # TorchRL's samplers read one key as `storage[:][key]`, at every call.
            return self._read_lazily(self.columns.paths)
        if is_key(index):  # Only this key is read.
            data = self.get(slice(None))[index]
            return data.clone() if isinstance(data, TensorDictBase) else data
        if isinstance(index, tuple) and (len(index) > self.ndim or any(part is ... for part in index)):
            return self.get(slice(0, None))[index]
        positions = self._find_positions(index, self.columns.ring.filled_count)
        return self._read(positions.ravel(), self._get_steps(positions.ravel()), positions.shape)

    def read_rows(self, index: torch.Tensor) -> Any:
        """`get` for a vector of positions that are known to be valid. Needs `ndim=1`."""
        return self._read(index.numpy(force=True), index.to(self.device, copy=True), (len(index),))

    def _read(self, positions: Positions, steps: torch.Tensor, shape: tuple[int, ...]) -> Any:
        columns = self.columns.read(positions)
        columns["index"] = self.expand_to_row_shape(steps)
        return self.structure.build(columns, shape, self.device)

    def expand_to_row_shape(self, values: torch.Tensor) -> torch.Tensor:
        if not (row_shape := self._get_row_shape()):
            return values
        return values.view(-1, *[1] * len(row_shape)).expand(-1, *row_shape)

    @property
    def _storage(self) -> Any:
        """The small columns only. Samplers look here for flags and ids, and otherwise call `get`."""
        if not (self.initialized and self._can_read_lazily):
            return None
        return self._read_lazily([path for path in self.columns.paths if self.columns.is_small(path)])

    @property
    def _can_read_lazily(self) -> bool:
        return () in self.structure.nodes and self.structure.is_plain and not self.columns.may_remove_rows

    def _read_lazily(self, paths: list[Any]) -> TensorDict:
        row_count = len(self)

        def read_column(path: Any) -> Any:
            if path == ("index",):
                return self.expand_to_row_shape(self._get_steps(np.arange(row_count)))
            return self.columns.read_column(path, row_count)

        return self.structure.build_lazily(
            [*paths, ("index",)], read_column, self._get_shape(row_count), self.device
        )

    def _get_steps(self, positions: Positions) -> torch.Tensor:
        steps = positions // math.prod(self._inner_shape) if self._inner_shape else positions.copy()
        return torch.from_numpy(steps).to(self.device)

    def _get_shape(self, row_count: int) -> tuple[int, ...]:
        inner_shape = self._inner_shape or ()
        return (row_count // math.prod(inner_shape), *inner_shape)

    @property
    def _total_shape(self) -> torch.Size | None:
        return torch.Size(self._get_shape(self.max_size)) if self.initialized else None

    def _find_positions(self, index: Any, row_count: int) -> Positions:
        """`arange(row_count).reshape(shape)[index]`, at a cost that depends only on the result's size."""
        shape = self._get_shape(row_count)
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        if self.ndim == 1 and isinstance(index, torch.Tensor | np.ndarray):
            positions = _to_numpy(index)
            if positions.dtype == np.int64 and positions.size:
                if positions.view(np.uint64).max() < row_count:  # A negative index is large when unsigned.
                    return positions
                if positions.min() > MAX_CAPACITY:
                    return self._find_rows_by_id(positions)
        parts = index if isinstance(index, tuple) else (index,)
        index = tuple(_to_numpy(part) if isinstance(part, torch.Tensor) else part for part in parts)
        if self.ndim == 1 and len(index) == 1 and isinstance(index[0], int | np.integer):
            if index[0] > MAX_CAPACITY:
                return self._find_rows_by_id(np.array(index[0]))
            return np.array(range(row_count)[index[0]])
        if self.ndim == 1 and len(index) == 1 and isinstance(index[0], slice):
            return np.arange(*index[0].indices(row_count))
        coordinates = [np.broadcast_to(axis, shape)[index] for axis in np.indices(shape, sparse=True)]
        return np.asarray(np.ravel_multi_index(coordinates, shape)) if row_count else coordinates[0]

    def _find_rows_by_id(self, ids: Positions) -> Positions:
        ring = self.columns.ring
        positions = np.asarray(ring.get_positions(ids))
        if not np.array_equal(ring.get_ids(positions.ravel()), ids.ravel()):
            raise IndexError("some of the rows with these ids have been evicted")
        return positions

    def _rand_given_ndim(self, batch_size: int) -> Any:
        """Indices are made where the generator is, and by default on the host, where the table needs them."""
        device = self._rng.device if self._rng is not None else "cpu"
        if self.ndim == 1:
            return torch.randint(len(self), (batch_size,), generator=self._rng, device=device)
        return tuple(
            torch.randint(length, (batch_size,), generator=self._rng, device=device)
            for length in self._get_shape(len(self))
        )

    def _get_at_keys(self, index: Any, *keys: Any) -> tuple[Any, ...]:
        """Some small leaves of some rows, or None for a key that is not stored."""
        paths = [None if key is None else _to_path(key) for key in keys]
        stored_paths = self.columns.paths
        if not all(self.columns.is_small(path) for path in paths if path in stored_paths):
            return Storage._get_at_keys(self, index, *keys)
        positions = torch.from_numpy(self._find_positions(index, len(self)))
        return tuple(
            self.columns.get_small_column(path)[positions] if path in stored_paths else None for path in paths
        )

    def flatten(self) -> Any:
        if self.ndim == 1:
            return self
        return TensorStorage(self.get(slice(0, None)).flatten(0, self.ndim - 1), device=self.device)

    # Conditional updates

    def _conditional_patch_leaf(self, key: Any) -> torch.Tensor:
        """TorchRL reads versions from a small leaf, and only the shape and dtype from a large one."""
        path = _to_path(key)
        if not self.initialized:
            raise RuntimeError("cannot update a buffer before its first write")
        if path not in self.columns.paths:
            raise KeyError(f"key {key} does not exist in the buffer")
        if self.columns.is_small(path):
            column = self.columns.get_small_column(path)
        else:
            template = self.columns.get_template(path)
            column = template.new_zeros(()).expand(self.max_size, *template.shape[1:])
        return column.unflatten(0, self._get_shape(self.max_size))

    def _apply_conditional_patch(self, index: torch.Tensor, patch: dict[Any, torch.Tensor]) -> None:
        positions = self._find_positions(index.unbind(-1) if index.ndim > 1 else index, len(self))
        leaves = {_to_path(key): value for key, value in patch.items()}
        if leaves:
            self.columns.update(positions.ravel(), leaves)
        self._bump_mutation_revision()

    # Saving

    def state_dict(self) -> dict[str, Any]:
        return self.columns.get_state() | {
            "structure": self.structure.get_state(),
            "inner_shape": self._inner_shape,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "table" not in state_dict:  # It is a LazyTensorStorage's.
            source = self._create_tensor_storage()
            source.load_state_dict(state_dict)
            return self._copy_from(source)
        self.columns = Columns.from_state(state_dict, self._table_options)
        self.structure = Structure.from_state(state_dict["structure"])
        self.max_size = self.columns.table.capacity
        self._inner_shape = state_dict["inner_shape"]
        self._bump_mutation_revision()

    def dumps(self, path: Any) -> None:
        """Write TorchRL's own format, with its checkpointer and hooks."""
        self._copy_to_tensor_storage().dumps(path)

    def loads(self, path: Any) -> None:
        source = self._copy_to_tensor_storage()  # Load hooks take the structure from it.
        source.loads(path)
        self._copy_from(source)

    def _create_tensor_storage(self) -> LazyTensorStorage:
        storage = LazyTensorStorage(self.max_size, ndim=self.ndim)
        storage.checkpointer = self.checkpointer
        return storage

    def _copy_to_tensor_storage(self) -> LazyTensorStorage:
        storage = self._create_tensor_storage()
        if len(self):
            data = self.get(slice(0, None)).cpu()
            storage.set(torch.arange(len(data)), data)
            storage._set_last_cursor(self._last_cursor_index)
        return storage

    def _copy_from(self, source: LazyTensorStorage) -> None:
        data = source[:] if len(source) else None
        self._empty()
        if data is not None:
            self.set(torch.arange(len(data)), data)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            raise TypeError(SHARING_ERROR)
        state = {name: value for name, value in vars(self).items() if not name.endswith("_value")}
        return state | {"columns": self.columns.get_state(), "_rng": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, columns=Columns.from_state(state["columns"], state["_table_options"]))

    def _content_devices(self) -> Any:
        return {self.device}

    def _share_memory_(self) -> None:
        raise TypeError(SHARING_ERROR)

    def _fork_safe(self) -> bool:
        """A forked child would not see the parent's later writes."""
        return False


def check_tensordict(data: Any) -> None:
    if type(data) is not TensorDict and not is_tensor_collection(data):
        raise TypeError(f"data must be a TensorDict, not {type(data).__name__}")


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(unravel_key(index)))


def _to_path(key: Any) -> tuple[str, ...]:
    key = unravel_key(key)
    return key if isinstance(key, tuple) else (key,)


def _is_scalar(index: Any) -> bool:
    return isinstance(index, int | np.integer) or getattr(index, "ndim", None) == 0


def _to_numpy(index: Any) -> Any:
    return index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
