"""Which casts a pull allows: they may round, but neither overflow nor change the kind of number."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from conduit_hpc.table.field import Field

_AMINMAX_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32)


@cache
def may_overflow(source_dtype: torch.dtype, target_dtype: torch.dtype) -> bool:
    if source_dtype == target_dtype:
        return False
    source, target = (Field(("",), (), dtype) for dtype in (source_dtype, target_dtype))
    return not target.low <= source.low <= source.high <= target.high


def check_cast(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    if not torch.can_cast(values.dtype, dtype):
        raise ValueError(f"'{name}' was pushed as {values.dtype}, which does not cast to {dtype}")
    if not may_overflow(values.dtype, dtype) or values.numel() == 0:
        return
    field = Field((name,), tuple(values.shape), dtype)
    if values.dtype in _AMINMAX_DTYPES:  # One pass decides it, unless a value is not finite.
        minimum, maximum = values.aminmax()
        if field.low <= minimum.item() and maximum.item() <= field.high:
            return
    try:
        field.conform(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"'{name}' was pushed as {values.dtype}, and overflows {dtype}: {error}") from None


class CastChecker(TorchFunctionMode):
    """Checks every `copy_`, for load hooks that choose the target of a value themselves."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and isinstance(args[1], torch.Tensor):
            check_cast("a tensor", args[1], args[0].dtype)
        return func(*args, **(kwargs or {}))
