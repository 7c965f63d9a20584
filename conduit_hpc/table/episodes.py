"""A shard of episodes. Each observation is stored once, and a view's windows are found through links."""

from collections.abc import Callable
from functools import partial

import numpy as np

from conduit_hpc.memory import host
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.table import commit, draws, links, windows
from conduit_hpc.table.census import COUNTED, Census
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.recipe import Recipe, rewards_are_summed
from conduit_hpc.table.rows import CONTEXT, FINAL, STEP, VERSION, Rows, stream_of
from conduit_hpc.table.rules import Sequences, Transitions
from conduit_hpc.table.shard import Identity, Shard
from conduit_hpc.table.spec import TableSpec
from conduit_hpc.table.store import NO_SPANS, Store


class EpisodeShard(Shard):
    census: Census

    def __init__(self, spec: TableSpec, store: Store, identity: Identity) -> None:
        super().__init__(spec, store, identity)
        assert spec.view
        self._view, self._reach, self._recipe = spec.view, tuple(spec.view.reach), Recipe(store.schema, spec)
        self.links = host.empty(16 * self.capacity).view(np.int32).reshape(-1, 4)
        self.keeps_rewards = rewards_are_summed(spec)
        self._recent: dict[int, Int64s] = {}  # by source
        self.copies_end = 0  # the sequence number after the last restored copy of a step

    @property
    def streams(self) -> int:
        """The environments that have written to it."""
        return sum(int(np.count_nonzero(recent.max(1) >= 0)) for recent in self._recent.values())

    def commit_steps(self, labels: Int64s, priorities: Floats, version: int) -> None:
        recent = self._get_recent(0, stream_of(labels.item(STEP, -1)) + 1)
        self._set_row_metadata(labels.shape[1], priorities, version)
        self._commit_labels(labels, labels.shape[1], COUNTED, recent, 0, NO_SPANS)

    def reserve_finals(self, finals: Rows) -> None:
        """Allocate now, so that a step is never committed without the final observations that follow it."""
        self.store.reserve_finals(finals, self.oldest)

    def _prepare_write(self, rows: Rows, source: int) -> Callable[[], None]:
        """Final observations come packed, and copies of another shard's steps in writes of their own."""
        labels, start, copy_count = rows.labels, self.write_count, self.copies
        stream_count, final_count = links.survey(labels)
        recent = self._get_recent(source, stream_count)
        step_count = rows.size - final_count
        if not step_count:
            final_address, final_spans = self.store.append_finals(rows, start, self.oldest)
            return partial(self._commit_labels, labels, 0, COUNTED, recent, final_address, final_spans)
        is_copy = bool(labels[STEP, 0] & CONTEXT)
        steps = rows
        if final_count:
            is_final = labels[STEP] & FINAL > 0
            steps, finals = rows.select(~is_final), rows.select(is_final)
            final_address, final_spans = self.store.append_finals(finals, start + step_count, self.oldest)
            # A run of steps is committed with the final observations up to the next run.
            label_edges = np.flatnonzero(np.append(~is_final, True))
            label_edges[0] = 0
        spans = self.store.append_ragged(steps, start + step_count, self.oldest)

        def write_remaining_runs() -> None:
            for run, first in self._store_remaining_runs(steps, spans, start):
                run_labels, run_address, run_spans = run.labels, 0, NO_SPANS
                if final_count:
                    label_start, label_stop = label_edges[[first, first + run.size]].tolist()
                    run_labels = labels[:, label_start:label_stop]
                    first_final = label_start - first
                    run_address = final_address + first_final * self.store.schema.record_size
                    run_spans = np.ascontiguousarray(final_spans[:, first_final:])
                self._set_row_metadata(run.size, run.priorities, run.labels[VERSION])
                state = 0 if is_copy else COUNTED
                self._commit_labels(run_labels, run.size, state, recent, run_address, run_spans)
            if is_copy:
                self.copies = copy_count + step_count

        return write_remaining_runs

    def _get_recent(self, source: int, stream_count: int) -> Int64s:
        """The sequence numbers of each stream's last steps, as `links.link` takes them."""
        recent = self._recent.get(source)
        if recent is None or len(recent) < stream_count:
            lookback, lookahead, _ = self._reach
            known, recent = recent, np.full((2 * stream_count, 1 << (lookback + lookahead).bit_length()), -1)
            if known is not None:
                recent[: len(known)] = known
            self._recent[source] = recent
        return recent

    def _commit_labels(
        self, labels: Int64s, count: int, state: int, recent: Int64s, final_address: int, final_spans: Int64s
    ) -> None:
        store = self.store
        self._commit_in_kernel(
            commit.commit_steps,
            count,
            state,
            self.links,
            recent,
            labels,
            self.removed,
            self._reach,
            store.finals,
            store.spans,
            store.schema.record_size,
            final_address,
            final_spans,
        )

    def check_can_overwrite(self) -> None:
        if self.oldest < self.copies_end:
            raise ValueError(
                "update is not supported for this table, which was saved from several shards: some steps "
                "have copies that would keep their old values. The last copy is evicted after "
                f"{self.copies_end + self.capacity - self.write_count:,} more steps, or by clear()"
            )

    def _overwrite_metadata(self, slots: Int64s, update: FieldUpdate) -> None:
        if self.keeps_rewards and update.has_rewards:
            self.links.view(np.float64)[slots, 1] = update.rewards

    def script(self, draw: Int64s) -> tuple[Int64s, list[Int64s]]:
        recipe, view, slots, count = self._recipe, self._view, draw[draws.SLOT], draw.shape[1]
        script = np.empty(recipe.lines * count, np.int64)
        match view:
            case Transitions(n_step, gamma, frames):
                windows.transitions(self.links, slots, n_step, gamma, frames, recipe.has_wide_reward, script)
            case Sequences(length):
                windows.sequences(self.links, slots, length, script)
        spans = [
            self.store.spans[
                column.stored, script[column.line * count : (column.line + column.repeat) * count]
            ]
            for column in recipe.ragged
        ]
        self.store.locate(script[: recipe.listed_lines * count])
        return script, spans
