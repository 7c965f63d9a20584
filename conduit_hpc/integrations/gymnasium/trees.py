"""Operations on nested dicts whose leaves are NumPy arrays or tensors. No function changes its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.integrations.gymnasium.spaces import Selection, convert_objects

Bools = NDArray[np.bool_]
Indices = NDArray[np.integer]


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    if isinstance(trees[0], dict):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*trees)


def list_leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return [leaf for member in tree.values() for leaf in list_leaves(member)]
    return [tree]


def select_members(tree: Any, selection: Selection) -> Any:
    if selection is None or not isinstance(tree, dict):
        return tree
    return {key: select_members(member, selection[key]) for key, member in tree.items() if key in selection}


def convert_to_numpy(value: Any) -> NDArray[Any]:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def take_rows(tree: Any, indices: Indices) -> Any:
    return map_leaves(lambda leaf: leaf[indices], tree)


def replace_rows(tree: Any, indices: Indices, rows: Any) -> Any:
    """A copy of `tree` with `rows` at `indices`, in a dtype that holds both."""

    def replace_in_leaf(leaf: Any, values: Any) -> Any:
        if leaf.shape[1:] != values.shape[1:]:
            raise ValueError(
                f"the environment returned a value of shape {list(values.shape[1:])} "
                f"for a field of shape {list(leaf.shape[1:])}"
            )
        if isinstance(leaf, torch.Tensor):
            values = torch.as_tensor(values, device=leaf.device)
            result = leaf.to(torch.promote_types(leaf.dtype, values.dtype), copy=True)
            result[indices] = values.to(result.dtype)
        else:
            values = convert_to_numpy(values)
            result = leaf.astype(np.result_type(leaf, values))
            result[indices] = values
        return result

    return map_leaves(replace_in_leaf, tree, rows)


def stack_rows(rows: Sequence[Any]) -> Any:
    """A batch of the values of single environments."""

    def stack_leaves(*leaves: Any) -> Any:
        if isinstance(leaves[0], torch.Tensor):
            return torch.stack(leaves)
        return convert_objects(leaves) if isinstance(leaves[0], str | bytes) else np.stack(leaves)

    return map_leaves(stack_leaves, *rows)


def compare_rows(first: Any, second: Any) -> Bools:
    """Whether two batches are equal, with shape [leaves, rows]."""

    def compare_leaves(left: Any, right: Any) -> Any:
        left, right = convert_to_numpy(left), convert_to_numpy(right)
        if left.shape != right.shape:
            return np.zeros(len(left), bool)
        return (left == right).all(tuple(range(1, left.ndim)))

    return np.array(list_leaves(map_leaves(compare_leaves, first, second)))
