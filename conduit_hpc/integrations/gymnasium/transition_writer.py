"""Writes transitions to a table: through a writer if it has a view, and otherwise as complete rows."""

from typing import Any, NamedTuple

from conduit_hpc.integrations.gymnasium.row_format import RowFormat
from conduit_hpc.integrations.gymnasium.trees import Bools, Indices, replace_rows, take_rows
from conduit_hpc.table.interface import BaseTable
from conduit_hpc.table.writer import Writer


class _Attempt(NamedTuple):
    """The last write, which an exception may have ended before or after its commit."""

    obs: Any
    next_obs: Any
    positions_before: Indices

    def get_last_obs(self, positions: Indices) -> Any:
        """The observation that each environment's last stored step led to."""
        was_written = positions != self.positions_before
        if was_written.all():
            return self.next_obs
        envs = was_written.nonzero()[0]
        return replace_rows(self.obs, envs, take_rows(self.next_obs, envs)) if len(envs) else self.obs


class TransitionWriter:
    """A recorder sets `has_gap` before it calls the environment, and clears it when the step is written.

    If it is still set at the next call, an exception has lost a step, and `close_gap` ends the open episodes.
    """

    def __init__(self, table: BaseTable, row_format: RowFormat, env_count: int | None) -> None:
        self.has_gap = False
        self._table = table
        self._row_format = row_format
        self._env_count = env_count
        self._has_view = table.view is not None
        # Created by the first write. AsyncVectorEnv reports an error in a worker's step, such as that a
        # forked child cannot write, but an error in its construction only breaks the pipe.
        self._writer: Writer | None = None
        self._attempt: _Attempt | None = None

    def write_transition(self, values: dict[str, Any], mask: Bools | None = None) -> None:
        """`values` has every field that `Record` can write. `mask` marks the environments that stepped."""
        row = self._row_format.build_row(values)
        if self._has_view:
            writer = self._writer = self._writer or self._table.writer(self._env_count)
            self._attempt = _Attempt(values["obs"], values["next_obs"], writer._steps.copy())
            writer.add(row, values["terminated"], values["truncated"], values["next_obs"], mask=mask)
        elif self._env_count is None:
            self._table.add(row)
        else:
            self._table.extend(row if mask is None else take_rows(row, mask.nonzero()[0]))

    def truncate_episodes(self, mask: Bools | None = None) -> None:
        """End open episodes at the observation that their last stored step led to. It is idempotent."""
        if self._writer is None or self._attempt is None:
            return
        try:
            self._writer.truncate(self._attempt.get_last_obs(self._writer._steps), mask)
        except (TypeError, ValueError):
            # The table rejects that observation. A new writer starts new episodes, and the windows that
            # would need it are never sampled.
            self._attempt = None
            self._writer = None
            if not self.has_gap:  # Otherwise the write has already raised this error.
                raise

    def close_gap(self) -> None:
        if self.has_gap:
            self.truncate_episodes()
            self.has_gap = False
