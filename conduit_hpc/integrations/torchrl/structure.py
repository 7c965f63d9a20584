"""Splits a TensorDict into its leaves, and rebuilds it with its nested batch sizes, names and classes."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    is_tensorclass,
)

from conduit_hpc.integrations.ring import nest_leaves
from conduit_hpc.table.schema import Path

Leaves = dict[Path, Any]  # tensors, and object arrays for non-tensor entries


class Node(NamedTuple):
    """The root or a nested TensorDict. `shape` and `names` omit the axes along which rows are stored."""

    shape: tuple[int, ...]
    names: tuple[str | None, ...] = ()
    tensorclass: Any = None
    stack_axis: int | None = None  # of a lazy stack whose members differ. They have the keys "0", "1", ...


class Structure:
    def __init__(self, nodes: dict[Path, Node] | None = None) -> None:
        self.nodes = nodes or {}
        self.empty_paths: list[Path] = []  # of the nodes that had no entries when they were first seen

    @property
    def is_plain(self) -> bool:
        return all(node.tensorclass is None and node.stack_axis is None for node in self.nodes.values())

    def split(self, data: Any, axis_count: int) -> tuple[Leaves, dict[Path, Node]]:
        """The leaves of `data`, whose first `axis_count` axes count rows, and the nodes that are new."""
        leaves: Leaves = {}
        new_nodes: dict[Path, Node] = {}
        self._collect(data, (), axis_count, leaves, new_nodes)
        leaves.pop(("index",), None)  # It is derived from the row's position.
        return leaves, new_nodes

    def add_nodes(self, nodes: dict[Path, Node], leaves: Leaves) -> None:
        self.nodes.update(nodes)
        self.empty_paths += [
            path for path in nodes if path and not any(leaf[: len(path)] == path for leaf in leaves)
        ]

    def build(self, columns: dict[str, Any], shape: tuple[int, ...], device: torch.device) -> Any:
        """A TensorDict from nested `columns`, whose single leading axis is reshaped to `shape`."""
        for path in self.empty_paths:
            nest_leaves({(*path, ""): None}, columns)
        return self._build_node(columns, (), Node(shape=()), shape, device)

    def build_lazily(
        self, paths: list[Path], read_column: Callable[[Path], Any], shape: tuple[int, ...], device: Any
    ) -> TensorDict:
        """A TensorDict of a plain structure that calls `read_column` when a leaf is first accessed."""

        def build_entry(entry: Any, path: Path) -> Any:
            node = self.nodes.get(path) or self.nodes[()]
            if entry is None:
                return _restore_leaf(read_column(path), shape)
            data = _create_tensordict({}, node, shape, device)
            data._tensordict = _LazyEntries(
                {key: partial(build_entry, entry[key], (*path, key)) for key in entry}
            )
            return data

        return build_entry(nest_leaves(dict.fromkeys(paths)), ())

    def get_state(self) -> dict[str, Any]:
        """Plain containers, which `torch.load` accepts with `weights_only`."""
        nodes = [(path, tuple(node)) for path, node in self.nodes.items()]
        return {"nodes": nodes, "empty_paths": list(self.empty_paths)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Structure":
        structure = cls({tuple(path): Node(*node) for path, node in state["nodes"]})
        structure.empty_paths = list(state["empty_paths"])
        return structure

    def _collect(
        self, data: Any, path: Path, axis_count: int, leaves: Leaves, new_nodes: dict[Path, Node]
    ) -> None:
        if (node := self.nodes.get(path)) is None:
            node = new_nodes[path] = _describe_node(data, axis_count)
        if type(data) is not TensorDict and is_tensorclass(data):
            data = data.to_tensordict(retain_none=False)
        if node.stack_axis is not None:
            entries = [(str(i), member) for i, member in enumerate(data.unbind(axis_count + node.stack_axis))]
        elif isinstance(data, LazyStackedTensorDict) and _has_different_members(data):
            raise ValueError(
                f"the members of the lazy stack at key {path} differ in their keys or shapes along the "
                "rows: write them with separate calls"
            )
        else:
            entries = data.items()
        for key, value in entries:
            if isinstance(value, torch.Tensor):
                leaves[(*path, key)] = value
            elif type(value) is not TensorDict and isinstance(value, NonTensorData | NonTensorStack):
                leaves[(*path, key)] = _to_object_array(value)
            else:
                self._collect(value, (*path, key), axis_count, leaves, new_nodes)

    def _build_node(
        self, columns: dict[str, Any], path: Path, parent: Node, shape: tuple[int, ...], device: torch.device
    ) -> Any:
        node = self.nodes.get(path) or Node(shape=parent.shape, names=parent.names)
        entries = {}
        for key, value in columns.items():
            if isinstance(value, dict):
                entries[key] = self._build_node(value, (*path, key), node, shape, device)
            elif value is not None:
                entries[key] = _restore_leaf(value, shape)
        if node.stack_axis is None:
            data = _create_tensordict(entries, node, shape, device)
        else:
            members = [entries[str(index)] for index in range(node.shape[node.stack_axis])]
            data = LazyStackedTensorDict(*members, stack_dim=len(shape) + node.stack_axis)
        return node.tensorclass.from_tensordict(data) if node.tensorclass else data


class _LazyEntries(MutableMapping[str, Any]):
    """A TensorDict's entries. One that is a `partial` is replaced by its result on first access."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> Any:
        if isinstance(self._entries[key], partial):
            self._entries[key] = self._entries[key]()
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def _describe_node(data: Any, axis_count: int) -> Node:
    names = tuple(data.names[axis_count:])
    is_mixed_stack = (
        isinstance(data, LazyStackedTensorDict)
        and data.stack_dim >= axis_count
        and _has_different_members(data)
    )
    return Node(
        shape=tuple(data.batch_size[axis_count:]),
        names=names if any(names) else (),
        tensorclass=type(data) if is_tensorclass(data) else None,
        stack_axis=data.stack_dim - axis_count if is_mixed_stack else None,
    )


def _has_different_members(stack: LazyStackedTensorDict) -> bool:
    shapes = [{key: value.shape for key, value in member.items()} for member in stack.tensordicts]
    return any(member_shapes != shapes[0] for member_shapes in shapes)


def _create_tensordict(
    entries: dict[str, Any], node: Node, shape: tuple[int, ...], device: Any
) -> TensorDict:
    batch_size = torch.Size((*shape, *node.shape))
    if node.names:
        return TensorDict(entries, batch_size, device, [*[None] * len(shape), *node.names])
    # The public constructor would take longer to validate the entries than the table takes to gather them.
    return TensorDict._new_unsafe(entries, batch_size, device, nested=False)


def _to_object_array(entry: Any) -> np.ndarray:
    values = [entry.tolist()]
    for _ in entry.batch_size:
        values = list(chain.from_iterable(values))
    return np.fromiter(values, object, len(values)).reshape(tuple(entry.batch_size))


def _restore_leaf(column: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(column, list):  # a text field
        column = np.array(column, object)
    if len(shape) != 1:
        column = column.reshape((*shape, *column.shape[1:]))
    return column if isinstance(column, torch.Tensor) else _to_non_tensor(column)


def _to_non_tensor(objects: np.ndarray) -> Any:
    if not objects.ndim:
        return NonTensorData(objects.item())
    if not objects.size:
        return NonTensorData(None, batch_size=objects.shape)
    if objects.ndim == 1:
        return NonTensorStack(*map(NonTensorData, objects))
    return NonTensorStack(*map(_to_non_tensor, objects))
