"""The array attributes of the replay buffer, such as `rewards`. They read and write the table's rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from conduit_hpc.integrations.ring import Positions

_IN_PLACE_METHODS = frozenset({"fill", "partition", "put", "sort"})


class RingArray(NDArrayOperatorsMixin):
    """Behaves as an array of `shape`, and copies only the steps (its first axis) that an index selects."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        read_steps: Callable[[Positions], NDArray[Any]],
        write_steps: Callable[[Positions, NDArray[Any]], None],
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.ndim = len(shape)
        self.size = int(np.prod(shape))
        self.itemsize = dtype.itemsize
        self.nbytes = self.size * dtype.itemsize
        self._read_steps = read_steps
        self._write_steps = write_steps

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[step] for step in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        steps, block_index = self._split_index(index)
        block = self._read_steps(steps)
        values = block[block_index]
        if isinstance(values, np.ndarray) and np.may_share_memory(values, block):
            return RingSlice.create(values, self, index)
        return values

    def __setitem__(self, index: Any, value: Any) -> None:
        steps, block_index = self._split_index(index)
        block = self._read_steps(steps)
        block[block_index] = value
        self._write_steps(steps, block)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("the buffer's rows are in a table, so reading them as an array needs a copy")
        values = np.asarray(self._read_steps(np.arange(len(self))), dtype)
        values.flags.writeable = bool(copy)  # A write to an implicit copy would be lost.
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _apply_ufunc(ufunc, method, inputs, options)

    def __getattr__(self, name: str) -> Any:
        """The other attributes of an array, such as `mean` and `reshape`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name not in _IN_PLACE_METHODS:
            return getattr(np.asarray(self), name)

        def call_in_place(*arguments: Any, **options: Any) -> None:
            values = np.array(self)
            getattr(values, name)(*arguments, **options)
            self[...] = values

        return call_in_place

    def __reduce__(self) -> Any:
        """A pickle or a copy is a plain array."""
        return np.array(self).__reduce__()

    def __repr__(self) -> str:
        return f"RingArray(shape={self.shape}, dtype={self.dtype})"

    def _split_index(self, index: Any) -> tuple[Positions, Any]:
        """The steps that `index` touches, and the equivalent index into a block of only those steps."""
        first, *others = (index or (...,)) if isinstance(index, tuple) else (index,)
        step_count = len(self)
        if isinstance(first, slice):
            return np.arange(*first.indices(step_count)), (slice(None), *others)
        steps = np.asarray(first)
        if steps.dtype.kind not in "iu":  # An ellipsis, a new axis or a mask
            return np.arange(step_count), index
        if (is_outside := (steps < -step_count) | (steps >= step_count)).any():
            raise IndexError(f"index {steps[is_outside][0]} is out of bounds for {step_count} steps")
        steps = steps.astype(np.int64) % step_count
        if not steps.ndim:
            return steps.reshape(1), (0, *others)
        unique_steps, inverse = np.unique(steps, return_inverse=True)
        return unique_steps, (inverse.reshape(steps.shape), *others)


class RingSlice(np.ndarray):
    """A copy where NumPy would return a view. Assignments and in-place operators also change the buffer.

    Its memory is read-only, so that any other write raises instead of being lost.
    """

    _source: tuple[RingArray, Any, NDArray[Any]] | None = None  # the array, the index, its writable memory

    @classmethod
    def create(cls, values: NDArray[Any], array: RingArray, index: Any) -> "RingSlice":
        ring_slice = values.view(cls)
        ring_slice.flags.writeable = False
        ring_slice._source = (array, index, values)
        return ring_slice

    def reload_values(self) -> None:
        """Precedes a write, because steps may have been added since the slice was read."""
        if self._source is not None:
            array, index, values = self._source
            values[...] = array[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._source is None:  # It was derived from a slice, as a copy or a read-only view.
            return super().__setitem__(key, value)
        self.reload_values()
        array, index, values = self._source
        values[key] = value
        array[index] = values

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        return _apply_ufunc(ufunc, method, inputs, options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


class RingArrayDict(dict[str, RingArray]):
    """The arrays of a Dict space. Assigning to a key writes the values to the buffer."""

    def __setitem__(self, key: str, value: Any) -> None:
        assign_array(self[key], value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def assign_array(target: RingArray | RingArrayDict, value: Any) -> None:
    if isinstance(target, RingArrayDict):
        for key in target:
            target[key] = value[key]
    elif value is not target:
        if np.shape(value) != target.shape:
            raise ValueError(f"expected an array of shape {target.shape}, not {np.shape(value)}")
        target[...] = value


def _apply_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compute on plain arrays, and assign the result to an `out` that belongs to a buffer."""
    for target in inputs[:1] if method == "at" else options.get("out", ()):
        if isinstance(target, RingSlice):
            target.reload_values()
    arrays = [np.asarray(value) if isinstance(value, RingArray | RingSlice) else value for value in inputs]
    if isinstance(options.get("where"), RingArray | RingSlice):
        options["where"] = np.asarray(options["where"])
    if method == "at":  # which ignores the read-only flag
        arrays[0] = np.array(arrays[0])
        ufunc.at(*arrays)
        inputs[0][...] = arrays[0]
        return None
    if not (targets := options.pop("out", None)):
        return getattr(ufunc, method)(*arrays, **options)
    results = tuple(None if target is None else np.array(target) for target in targets)
    computed = getattr(ufunc, method)(*arrays, out=results, **options)
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target[...] = result
    return targets[0] if len(targets) == 1 else computed
