"""The way into a table with a view."""

import weakref
from collections import defaultdict
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.locks import run_to_completion
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.native import direct, kernel
from conduit_hpc.table import priorities as row_priorities
from conduit_hpc.table.checks import whole_number
from conduit_hpc.table.conversion import convert_to_array
from conduit_hpc.table.field import Field
from conduit_hpc.table.finals import Finals
from conduit_hpc.table.recipe import rewards_are_summed
from conduit_hpc.table.recognizer import ANY_ROWS, ONE_ROW
from conduit_hpc.table.rows import (
    FINAL,
    MAX_STREAMS,
    POSITION_SHIFT,
    REWARD,
    STEP,
    STREAM_SHIFT,
    TERMINATED,
    VERSION,
    Rows,
    label_lines,
    labels_of,
)
from conduit_hpc.table.schema import Row, Schema, flatten
from conduit_hpc.table.shard import NO_PRIORITIES
from conduit_hpc.table.sink import StepSink
from conduit_hpc.table.spec import UNLIMITED
from conduit_hpc.table.waiting import Wait, check_timeout

if TYPE_CHECKING:
    from conduit_hpc.table.interface import BaseTable

Bools = NDArray[np.bool_]

_NEXT = 1 << POSITION_SHIFT
_FLAG_NAMES = frozenset(
    name + plural
    for name in ("terminated", "truncated", "done", "terminal", "termination", "truncation", "timeout")
    for plural in ("", "s")
)
_TERMINATED, _TRUNCATED, _ACTIVE, _ENDING = range(4)  # the lines of a writer's flags


class Streams:
    """Numbers the environments of a table's writers. Those of a writer that is gone are used again."""

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self._issued = 0

    def take(self, count: int, holder: object) -> int:
        """The first of `count` in a row."""
        if self._spare[count]:
            first = self._spare[count].pop()
        elif self._issued + count > MAX_STREAMS:
            raise ValueError(f"one process can write at most {MAX_STREAMS:,} environments to a table")
        else:
            first, self._issued = self._issued, self._issued + count
        weakref.finalize(holder, self._spare[count].append, first)
        return first


@direct
@kernel("int64(boolean[:, ::1])")
def _find_endings(flags: Bools) -> int:
    terminated, truncated, active, ending = (
        flags[_TERMINATED],
        flags[_TRUNCATED],
        flags[_ACTIVE],
        flags[_ENDING],
    )
    count = 0
    for env in range(len(ending)):
        ending[env] = active[env] & (terminated[env] | truncated[env])
        count += ending[env]
    return count


@kernel("int64[:, ::1](int64[:, ::1], boolean[:, ::1], int64, int64, int64, int64)")
def _label_endings(
    labels: Int64s, flags: Bools, count: int, ahead: int, version: int, ragged_count: int
) -> Int64s:
    finals, done = np.zeros((len(labels) + ragged_count, count), np.int64), 0
    for env in range(labels.shape[1]):
        if flags[_ENDING, env]:
            finals[STEP, done] = labels[STEP, env] + ahead + FINAL + TERMINATED * flags[_TERMINATED, env]
            finals[VERSION, done], done = version, done + 1
    return finals


@direct
@kernel("void(int64[::1], boolean[:, ::1], int64, int64[::1])")
def _compute_next_steps(steps: Int64s, flags: Bools, ahead: int, next_steps: Int64s) -> None:
    active, ending = flags[_ACTIVE], flags[_ENDING]
    for env in range(len(steps)):
        next_steps[env] = (steps[env] + ahead * active[env]) & ((_NEXT - 1) | (np.int64(ending[env]) - 1))


def _schema_like(steps: Row, batched: bool) -> Schema:
    """A first reward of 0 or 1 does not mean that all will be whole."""
    return Schema(
        [
            Field(f.path, f.shape, torch.float32)
            if f.path == ("reward",) and not f.dtype.is_floating_point
            else f
            for f in Schema.like(steps, batched).fields
        ]
    )


def _check_tuples(step: Row, environments: int) -> None:
    """An LSTM's `(h, c)` for two environments would pass for one array of each."""
    for path, value in flatten(step):
        if isinstance(value, tuple) and {getattr(its, "shape", ())[:1] for its in value} == {(environments,)}:
            raise ValueError(
                f"field '{'.'.join(path)}' is a tuple whose members may each cover all {environments} "
                "environments: name them in a dict, or pass a list if each is one environment's"
            )


class Writer:
    """Writes the steps of one environment, or of several at once. One thread at a time may use it.

    A call commits its steps, their final observations and the environments' positions together.
    """

    def __init__(self, table: "BaseTable", num_envs: int | None) -> None:
        self.num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
        self._table, self._count, self._expected = table, self.num_envs or 1, self.num_envs or ONE_ROW
        table._check_writer(self._count)
        first = table._lock.run(table._streams.take, self._count, self)
        self._labels = labels_of(label_lines(True, 0), self._count, NO_PRIORITIES, 0)  # of the next step
        self._steps = self._labels[STEP]
        self._steps[:] = np.arange(first, first + self._count) << STREAM_SHIFT
        self._next_steps = np.empty(self._count, np.int64)  # what `_steps` becomes when the call commits
        self._rewards = self._labels[REWARD].view(np.float64) if rewards_are_summed(table._spec) else None
        self._flags = np.zeros((4, self._count), bool)
        self._lines = list(self._flags)
        self._finals: Finals | None = None
        self._is_cut_off = False

    def add(
        self,
        step: Row,
        terminated: Any = False,
        truncated: Any = False,
        final_obs: Any = None,
        priority: Any = None,
        mask: Any = None,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies in `obs`, the action taken there, its reward, and any other fields.

        Where the step ends an episode, `final_obs` is the observation that it led to.
        `mask` skips environments.
        """
        table = self._table
        if table._fork_guard.is_inherited:
            table._check_writable()
        version = table._version if version is None else whole_number("version", version, least=0)
        if timeout is not None:
            check_timeout(timeout)
        priorities = None if priority is None else self._priorities(priority)
        self._set(_TERMINATED, "terminated", terminated)
        self._set(_TRUNCATED, "truncated", truncated)
        self._set(_ACTIVE, "mask", True if mask is None else mask)
        is_masked = mask is not None and not self._lines[_ACTIVE].all()
        table._lock.run(self._add_locked, step, final_obs, priorities, is_masked, version, timeout)

    def _add_locked(
        self,
        step: Row,
        final_obs: Any,
        priorities: Floats | None,
        is_masked: bool,
        version: int,
        timeout: float | None,
    ) -> None:
        table = self._table
        schema = table._schema or _schema_like(step, batched=self.num_envs is not None)
        if type(step) is not dict or not _FLAG_NAMES.isdisjoint(step):
            self._check_flags(schema, step, self.num_envs is not None, self._flags)
        finals = self._end(schema, final_obs, _NEXT, version)
        if table._schema and not is_masked and not self._is_cut_off:
            final_row_count = table._reserve_finals(finals) if finals else 0
            room = max(table._room() - final_row_count, 0) if table._writes_wait else UNLIMITED
            start = table._sink.write_count
            if run_to_completion(self._write_packed, step, room, priorities, finals, version, start):
                return
        rows = self._conform(schema, step, priorities, version, is_masked)
        self._write(rows, finals, version, timeout, waits_for_all_rows=True)

    def _write_packed(
        self, step: Row, room: int, priorities: Floats | None, finals: Rows | None, version: int, start: int
    ) -> bool:
        """The fast path, as `BaseTable._write_packed`."""
        sink = cast(StepSink, self._table._sink)
        if sink.write_count == start:
            if not sink.try_pack(step, self._expected, room):
                return False
            if self._rewards is not None:
                if type(reward := step["reward"]) is torch.Tensor:
                    reward = reward.detach().cpu().double().numpy()
                self._rewards[:] = reward.ravel() if self.num_envs else reward
            sink.commit_steps(self._labels, NO_PRIORITIES if priorities is None else priorities, version)
        self._finish(finals, start + self._count, version)
        return True

    def extend(
        self,
        steps: Row,
        terminated: Any = False,
        truncated: Any = False,
        final_obs: Any = None,
        priorities: Any = None,
        *,
        version: int | None = None,
    ) -> None:
        """Copies in consecutive steps of one episode, along a leading axis. The flags are the last step's."""
        table = self._table
        table._check_writable()
        if self.num_envs:
            raise TypeError("extend takes one environment's steps: use a writer without num_envs")
        version = table._version if version is None else whole_number("version", version, least=0)
        if priorities is not None:
            priorities = row_priorities.checked(priorities, table._spec.max_priority)
        self._set(_TERMINATED, "terminated", terminated)
        self._set(_TRUNCATED, "truncated", truncated)
        self._set(_ACTIVE, "mask", True)
        table._lock.run(self._extend_locked, steps, final_obs, priorities, version)

    def _extend_locked(self, steps: Row, final_obs: Any, priorities: Floats | None, version: int) -> None:
        table = self._table
        schema = table._schema or _schema_like(steps, batched=True)
        rows = table._conform(schema, steps, ANY_ROWS, priorities, version)
        if not rows.size:
            raise ValueError("extend needs at least one step")
        flags = np.zeros((len(self._flags), rows.size), bool)
        flags[_ACTIVE], flags[:, -1:] = True, self._flags
        self._check_flags(schema, steps, True, flags)
        finals = self._end(schema, final_obs, rows.size * _NEXT, version)
        self._label(schema, rows, self._steps + np.arange(0, rows.size * _NEXT, _NEXT))
        self._write(rows, finals, version, None, waits_for_all_rows=False)

    def truncate(self, final_obs: Any, mask: Any = None) -> None:
        """Ends episodes at the observation that their last step led to, as a reset does."""
        self._table._check_writable()
        self._set(_ACTIVE, "mask", True if mask is None else mask)
        self._flags[_TERMINATED], self._flags[_TRUNCATED] = False, self._steps >= _NEXT
        self._table._lock.run(self._truncate_locked, final_obs)

    def _truncate_locked(self, final_obs: Any) -> None:
        table = self._table
        if table._schema and (finals := self._end(table._schema, final_obs, 0, table._version)):
            self._write(None, finals, table._version, None, waits_for_all_rows=True)

    def _priorities(self, priority: Any) -> Floats:
        priorities = row_priorities.checked(priority, self._table._spec.max_priority)
        if len(priorities) != self._count and np.ndim(priority):
            raise ValueError(f"got {len(priorities)} priorities for {self._count} environments")
        return priorities if len(priorities) == self._count else priorities.repeat(self._count)

    def _set(self, line: int, name: str, value: Any) -> None:
        if value is True or value is False:
            return self._lines[line].fill(value)
        flags = value if type(value) is np.ndarray else convert_to_array(name, value)
        if flags.ndim and flags.shape != (self._count,) and flags.shape != (self._count, 1):
            raise ValueError(f"{name} has shape {list(flags.shape)}, not [{self.num_envs or ''}]")
        if flags.dtype != bool and not (flags.dtype.kind in "iuf" and np.isin(flags, (0, 1)).all()):
            raise TypeError(f"{name} must be true or false, not {value!r:.60}")
        self._lines[line][:] = flags.ravel() if flags.ndim > 1 else flags

    @staticmethod
    def _check_flags(schema: Schema, steps: Any, batched: bool, flags: Bools) -> None:
        """Refuses an ending that only a field tells of, since windows would run on past it."""
        for field in schema.fields:
            if field.name in _FLAG_NAMES and field.size == field.dtype.itemsize and field.name in steps:
                told = field.numbers(field.conform(steps[field.name], batched)).ravel() != 0
                goes_on = flags[_ACTIVE] & ~flags[_TERMINATED] & ~flags[_TRUNCATED]
                if len(told) == len(goes_on) and (told & goes_on).any():
                    raise ValueError(
                        f"field '{field.name}' is true, but a field ends no episode: "
                        "pass terminated= or truncated= too, or give the field another name"
                    )

    def _end(self, schema: Schema, final_obs: Any, ahead: int, version: int) -> Rows | None:
        """The checked rows that end episodes, `ahead` of their next step. It also sets `_next_steps`."""
        count = _find_endings(self._flags)
        _compute_next_steps(self._steps, self._flags, ahead, self._next_steps)
        if not count:
            return None
        if self._finals is None or self._finals.schema is not schema:
            self._finals = Finals(schema)
        labels = _label_endings(self._labels, self._flags, count, ahead, version, len(schema.ragged))
        return self._finals.rows(final_obs, self._lines[_ENDING] if self.num_envs else None, labels)

    def _conform(
        self, schema: Schema, step: Row, priorities: Floats | None, version: int, is_masked: bool
    ) -> Rows:
        table = self._table
        if self.num_envs and self.num_envs > 1:
            _check_tuples(step, self.num_envs)
        rows = table._conform(schema, step, self._expected, priorities, version)
        if rows.size != self._count:
            raise ValueError(f"the step has {rows.size} rows, not one for each of {self._count} environments")
        self._label(schema, rows, self._steps)
        return rows.select(self._lines[_ACTIVE]) if is_masked else rows

    def _label(self, schema: Schema, rows: Rows, steps: Int64s) -> None:
        """They have passed every check, so the first also fix the table's fields."""
        if not self._table._schema:
            self._table._allocate(schema)
        rows.labels[STEP] = steps
        if self._rewards is not None:
            index = [field.path for field in schema.fields].index(("reward",))
            rows.labels[REWARD].view(np.float64)[:] = (
                schema.fields[index].numbers(rows.columns[index]).ravel()
            )

    def _write(
        self,
        rows: Rows | None,
        finals: Rows | None,
        version: int,
        timeout: float | None,
        *,
        waits_for_all_rows: bool,
    ) -> None:
        """The slow path. After a stopping job has ended a wait, it drops steps, which would span a gap."""
        table, sink = self._table, self._table._sink
        if self._is_cut_off:
            return
        rows = rows.within_reach_of(sink.device) if rows and rows.size else None
        row_count = (rows.size if rows else 0) + (table._reserve_finals(finals) if finals else 0)
        wait = Wait(timeout, lambda: f"room in {table._describe()}")
        if table._writes_wait and table._room() < row_count:
            required_count = min(row_count, sink.capacity) if waits_for_all_rows else 1
            if not table._await_room(lambda: required_count, wait):  # A step that times out has not begun.
                self._is_cut_off = True
                return
            if table._room() < row_count:
                self._write_in_parts(rows, finals, version, wait)
                return
            if finals:  # Other threads have written meanwhile.
                table._reserve_finals(finals)
        run_to_completion(self._write_whole, rows, finals, version, sink.write_count)

    def _write_whole(self, rows: Rows | None, finals: Rows | None, version: int, start: int) -> None:
        sink = self._table._sink
        if rows and sink.write_count == start:
            sink.write(rows)
        self._finish(finals, start + rows.size if rows else start, version)

    def _write_in_parts(self, rows: Rows | None, finals: Rows | None, version: int, wait: Wait) -> None:
        """For more rows than can be free at once.

        If an exception ends it, the next steps start new episodes, so that no window spans the missing rows.
        """
        table = self._table
        self._steps &= _NEXT - 1
        self._is_cut_off = bool(
            (rows and not table._put(rows, version, wait.get_remaining_timeout()))
            or (finals and not table._put_finals(finals, wait.get_remaining_timeout()))
        )
        self._steps[:] = self._next_steps

    def _finish(self, finals: Rows | None, steps_end: int, version: int) -> None:
        """Idempotent. `steps_end` is the sink's `write_count` after the steps."""
        table = self._table
        if finals and table._sink.write_count == steps_end:
            table._sink.write(finals)
        self._steps[:] = self._next_steps
        if table._judges or table._waiting_readers:
            table._announce_write(version)
