"""What `sample` returns."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.memory import HOST
from conduit_hpc.memory.base import Int64s
from conduit_hpc.table import draws
from conduit_hpc.table.draws import ID, MASS, VERSION

Scale = tuple[float, float, float, torch.device]  # the table's total and least mass at the draw, beta, device


class _Lazy:
    """`functools.cached_property`, without the lock that it takes before Python 3.12."""

    def __init__(self, compute: Callable[["Batch"], torch.Tensor]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, batch: "Batch | None", _: object = None) -> Any:
        if batch is None:
            return self
        batch.__dict__[self._compute.__name__] = tensor = self._compute(batch)
        return tensor


class Batch(dict[str, Any]):
    """A mapping of tensors and lists of text, nested as the rows were.

    Its attributes have one value for each row.
    """

    lengths: Mapping[str, torch.Tensor] = MappingProxyType({})
    """For each ragged field, by its dotted name, the real elements in each row. The rest is zeros."""

    _draw: Int64s
    _scale: Scale

    @classmethod
    def of(cls, fields: Any, draw: Int64s, scale: Scale) -> "Batch":
        batch = cls(fields)
        batch._draw, batch._scale = draw, scale
        return batch

    def with_fields(self, fields: Mapping[str, Any]) -> "Batch":
        """The same rows, with other tensors."""
        batch = Batch(fields.items())
        vars(batch).update(vars(self))
        return batch

    @_Lazy
    def ids(self) -> torch.Tensor:
        """Each row's lasting name, for `update_priorities`."""
        return self._tensor(self._draw[ID].copy())

    @_Lazy
    def versions(self) -> torch.Tensor:
        """The policy version that each row was written with."""
        return self._tensor(self._draw[VERSION].copy())

    @_Lazy
    def probabilities(self) -> torch.Tensor:
        """The chance of each row at its draw. It is 1 in a queue and in epochs."""
        return self._tensor(self._draw[MASS].view(np.float64) / self._scale[0])

    @_Lazy
    def weights(self) -> torch.Tensor:
        """Importance weights, scaled so that the largest in the whole table is 1."""
        _, least, beta, _ = self._scale
        return self._tensor(draws.weights(self._draw, least, beta))

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        if torch.is_inference_mode_enabled():  # The tensor is cached, and autograd may need it later.
            with torch.inference_mode(False):
                return self._tensor(values)
        device, tensor = self._scale[3], torch.from_numpy(values)
        return tensor if device == HOST.device else tensor.to(device, non_blocking=True)
