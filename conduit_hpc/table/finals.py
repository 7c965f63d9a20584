"""Checks and packs the observations that follow the last steps of episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory import HOST
from conduit_hpc.memory.base import Int64s
from conduit_hpc.table.rows import BLANK, STEP, TERMINATED, Rows, as_bytes, joined, moved, take
from conduit_hpc.table.schema import Schema

_ONLY = np.ones(1, bool)


class Finals:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        observed = [index for index, field in enumerate(schema.fields) if field.path[0] == "obs"]
        self._obs = Schema([schema.fields[index] for index in observed])
        self._places = [slice(schema.offsets[i], schema.offsets[i] + schema.fixed[i].size) for i in observed]
        self._ragged = [place for place, index in enumerate(schema.ragged) if index in observed]

    def rows(self, final_obs: Any, ending: NDArray[np.bool_] | None, labels: Int64s) -> Rows:
        """`labels` are those of the environments that are `ending`, which is None for a lone one."""
        is_listed = isinstance(final_obs, list | tuple) and any(
            item is None or isinstance(item, Mapping) for item in final_obs
        )
        if ending is not None and (is_listed or getattr(final_obs, "dtype", None) == np.dtype(object)):
            self._check_count(len(final_obs), ending)  # as Gymnasium gives them: one object for each
            envs = enumerate(ending.nonzero()[0])
            return joined([self.rows(final_obs[env], None, labels[:, i : i + 1]) for i, env in envs])

        records = np.zeros((labels.shape[1], self.schema.record_size), np.uint8)
        flats: list[Any] = [np.empty(0, np.uint8)] * len(self.schema.ragged)
        rows = Rows([records], flats, labels, packed=True)
        if final_obs is None:
            if not (labels[STEP] & TERMINATED).all():
                raise ValueError(
                    "a truncated episode needs its final_obs, which values are bootstrapped from"
                )
            labels[STEP] |= BLANK
            return rows
        try:
            columns, values, sizes = self._obs.conform({"obs": final_obs}, batched=ending is not None)
        except (TypeError, ValueError) as error:
            raise type(error)(f"final_obs: {error}") from None
        if ending is None:
            ending = _ONLY
        self._check_count(len(columns[0]), ending)
        chosen = ending.nonzero()[0]
        for place, column in zip(self._places, columns, strict=True):
            records[:, place] = moved(as_bytes(take(column, chosen)), HOST.device)
        if values:
            given = Rows([], values, np.array(sizes)).select(ending)
            for index, flat, its_sizes in zip(self._ragged, given.flats, given.labels, strict=True):
                flats[index], rows.ragged_sizes[index] = moved(flat, HOST.device), its_sizes
        return rows

    @staticmethod
    def _check_count(count: int, ending: NDArray[np.bool_]) -> None:
        if count != len(ending):
            raise ValueError(f"final_obs has {count} rows, not one for each of {len(ending)} environments")
