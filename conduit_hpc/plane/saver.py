"""An owner's part in a checkpoint, which is taken between two rounds once all learners have asked for it."""

import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.plane.post import Post
from conduit_hpc.plane.served_table import ServedTable
from conduit_hpc.plane.weights import view_weights
from conduit_hpc.transport.council import Council
from conduit_hpc.transport.tensor_block import view_tensors
from conduit_hpc.transport.weight_buffers import WeightBuffers

POLL_SECONDS = 0.02
LAST_ROWS_SECONDS = 5.0  # that a checkpoint after a signal waits for actors to return


class _Failure(Exception):
    """Some owner's, raised on all."""


def _find_state_holders(digests: Sequence[dict[int, bytes]]) -> dict[int, list[int]]:
    """Return, for each learner, the first owner and learner with an identical state, which alone is saved."""
    first_holders: dict[bytes, list[int]] = {}
    return {
        learner: first_holders.setdefault(digest, [owner, learner])
        for owner, owner_digests in enumerate(digests)
        for learner, digest in owner_digests.items()
    }


class Saver:
    """Learners send their requests and states through their `CheckpointSlot`s."""

    def __init__(
        self,
        post: Post,
        tables: Sequence[ServedTable],
        council: Council,
        weight_buffers: WeightBuffers,
        tick: Callable[[], None],
    ) -> None:
        """`tick` is called whenever all owners have been heard from."""
        self._post, self._tables, self._council, self._tick = post, tables, council, tick
        self._weight_buffers = weight_buffers
        self._due_since: float | None = None
        self.save = post.meter.timed("save", self._save)
        self.has_saved = False
        self._pending_learners: list[int] = []  # as of this round's record
        self._requesting_learners: list[int] = []  # of the checkpoint that is due

    @property
    def is_due(self) -> bool:
        return self._due_since is not None

    def asking(self) -> int:
        slots = self._post.checkpoint_slots
        self._pending_learners = [learner for learner, slot in slots.items() if slot.is_pending()]
        return len(self._pending_learners)

    def prepare(self) -> None:
        """The rows that have been written by now go in first."""
        self._due_since = time.monotonic()
        self._requesting_learners = self._pending_learners
        for table in self._tables:
            table.ingestion.mark()

    def is_ready(self, awaits_actors: bool) -> bool:
        if self._due_since is None or (
            awaits_actors and time.monotonic() - self._due_since < LAST_ROWS_SECONDS
        ):
            return False
        return all(table.ingestion.has_reached_marks() for table in self._tables)

    def _save(self) -> None:
        """Collective among owners."""
        from conduit_hpc.plane import shelf

        post, is_first, answer, folder = self._post, self._post.seat.index == 0, "", None
        self._due_since = None
        requests: dict[int, tuple[int, NDArray[np.uint8]]] = {}
        digests = self._together(lambda: self._copy_requests(requests))
        if any(digest is None for owner_digests in digests for digest in owner_digests.values()):
            return  # A learner is replacing its request. The others stay pending until it has.
        try:
            folder, name = self._together(lambda: is_first and (shelf.begin(post.output), uuid.uuid4().hex))[
                0
            ]
            holders = _find_state_holders(digests)
            states = {
                learner: view_tensors(content)
                for learner, (_, content) in requests.items()
                if holders[learner][1] == learner
            }
            parts = self._together(lambda: self._write(folder, name, states), only_to_first=True)
            self._together(
                lambda: shelf.finish(folder, self._manifest(name, parts, holders)) if is_first else None
            )
            self.has_saved = True
        except _Failure as failure:
            answer = f"cannot save a checkpoint in '{post.output}': {failure}. The earlier ones are untouched"
            if is_first and folder:
                shutil.rmtree(folder, ignore_errors=True)
        for learner, (version, _) in requests.items():
            post.checkpoint_slots[learner].response.post(version, answer.encode())

    def _together(self, action: Callable[[], Any], only_to_first: bool = False) -> Any:
        """Every owner's result. A thread does the work, so that the owners keep meeting meanwhile."""
        comm = self._post.comm
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(action)
            while self._council.is_true_anywhere(bool(wait([work], POLL_SECONDS).not_done)):
                self._tick()
        error = work.exception()
        fault = error.strerror or str(error) if isinstance(error, OSError) else None
        if error and not fault:
            raise error
        if faults := list(filter(None, comm.allgather(fault))):
            raise _Failure(faults[0])
        return comm.gather(work.result()) if only_to_first else comm.allgather(work.result())

    def _copy_requests(self, requests: dict[int, tuple[int, NDArray[np.uint8]]]) -> dict[int, bytes | None]:
        """Fill `requests`, and return each learner's digest, or None if it has withdrawn its request."""
        from xxhash import xxh3_128_digest

        digests: dict[int, bytes | None] = {}
        for learner in self._requesting_learners:
            requests[learner] = version, content = self._post.checkpoint_slots[learner].request.read()
            digests[learner] = xxh3_128_digest(content.data) if version > 0 else None
        return digests

    def _write(self, folder: Path, name: str, states: dict[int, Any]) -> tuple[list[Any], int]:
        from conduit_hpc.plane import saved_state
        from conduit_hpc.table.saving.archive import writing
        from conduit_hpc.table.saving.saved import file_of

        me, version = self._post.seat.index, 0
        with writing(folder / file_of(me)) as archive:
            archive.header["part"] = [name, me]
            shards = [table.keeper.save(archive) for table in self._tables]
            for learner, tensors in states.items():
                saved_state.save_state(archive, learner, tensors)
            if me == self._post.plan.all("learner")[0].owner and self._weight_buffers.get_version():
                version, content = self._weight_buffers.copy_newest()
                saved_state.save_weights(archive, view_weights(content))
        return shards, version

    def _manifest(self, name: str, parts: Sequence[Any], holders: dict[int, list[int]]) -> dict[str, Any]:
        post, (shards, versions) = self._post, zip(*parts, strict=True)
        tables = zip(post.job.tables, self._tables, zip(*shards, strict=True), strict=True)
        return {
            "id": name,
            **post.origin.build_manifest_entries(),
            "time": time.time(),
            "owners": len(parts),
            "weights": {"version": max(versions), "owner": versions.index(max(versions))},
            "states": [holders.get(learner, holders[min(holders)]) for learner in range(max(holders) + 1)],
            "tables": {name: table.keeper.entry(its, max(versions)) for name, table, its in tables},
        }
