"""Reads rows of another library's HDF5 datasets as that library does: numbers, text and encoded images."""

import io
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from conduit_hpc.table.field import Field
from conduit_hpc.table.text import DEFAULT_MAX_BYTES

# The table's `Field`s, nested as a row is. None selects everything.
Selection = Mapping[str, Any] | Field | None
# Whether a two-dimensional uint8 dataset may hold one encoded image in each row.
ImagePredicate = Callable[[Any], bool]

_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")  # JPEG and PNG
_TUPLE_PREFIX = "_index_"  # of Minari's names for the members of a tuple


class Column:
    """One dataset, with a row for each step."""

    def __init__(self, dataset: Any, field: Field | None, may_hold_images: ImagePredicate | None) -> None:
        self.dataset = dataset
        self._text_type = None
        if h5py.check_string_dtype(dataset.dtype):
            self._text_type = bytes if field and field.text_type is bytes else str
        self._may_hold_images = may_hold_images

    def __len__(self) -> int:
        if not self.dataset.shape:
            raise ValueError(f"{self.dataset.name} is a single value, not a row for each step")
        return len(self.dataset)

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        values = (self.dataset.asstr("utf-8") if self._text_type is str else self.dataset)[start:stop]
        if not self._holds_images:
            return values
        return np.stack([np.asarray(Image.open(io.BytesIO(row.tobytes()))) for row in values])

    def clear_rows(self, values: NDArray[Any], mask: NDArray[np.bool_]) -> None:
        """Set rows of `values` to zeros, or to empty if their length varies."""
        if values.dtype.kind not in "OS":
            values[mask] = 0
            return
        for index in mask.nonzero()[0]:
            values[index] = values[index][:0]

    def declare_field(self) -> dict[str, Any]:
        if self._text_type:
            return {"shape": [max([DEFAULT_MAX_BYTES, *map(len, self.dataset[:])])], "dtype": "str"}
        if self._holds_images:
            image = self.read_rows(0, 1)[0]
            return {"shape": list(image.shape), "dtype": image.dtype.name}
        if (element_type := h5py.check_vlen_dtype(self.dataset.dtype)) is not None:
            max_length = max([1, *map(len, self.dataset[:])])
            return {"shape": [max_length], "dtype": element_type.name, "ragged": True}
        return {"shape": list(self.dataset.shape[1:]), "dtype": self.dataset.dtype.name}

    @cached_property
    def _holds_images(self) -> bool:
        """Minari stores JPEGs in variable-length rows, or as a matrix if an episode's have one size."""
        dataset = self.dataset
        is_matrix = dataset.dtype == np.uint8 and dataset.ndim == 2
        if not (is_matrix or h5py.check_vlen_dtype(dataset.dtype) == np.uint8):
            return False
        if not dataset[0].tobytes().startswith(_IMAGE_SIGNATURES):
            return False
        return not is_matrix or bool(self._may_hold_images and self._may_hold_images(dataset))


def open_columns(
    group: Any, path: str | Mapping[str, str], selection: Selection, may_hold_images: ImagePredicate | None
) -> Any:
    """The selected datasets at `path`, as nested `Column`s, or None if there are none. It opens no others.

    `path` is a name in `group`, or the name of each member. A tuple's members are named as `Record` does.
    """
    if isinstance(path, str):
        node = group.get(path)
        if isinstance(node, h5py.Dataset):
            return Column(node, selection if isinstance(selection, Field) else None, may_hold_images)
        group, path = node, {name.removeprefix(_TUPLE_PREFIX): name for name in node or ()}
    member_selections = selection if isinstance(selection, Mapping) else dict.fromkeys(path)
    members = {
        key: open_columns(group, name, member_selections[key], may_hold_images)
        for key, name in path.items()
        if key in member_selections
    }
    return {key: member for key, member in members.items() if member is not None} or None
