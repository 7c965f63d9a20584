"""The in-process table: its construction, its files, and the calls that a job's tables lack."""

import operator
import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from conduit_hpc.locks import run_to_completion
from conduit_hpc.memory import memory_on
from conduit_hpc.memory.base import Int64s
from conduit_hpc.table import draws
from conduit_hpc.table import ids as row_ids
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.checks import real_number, vector, whole_number
from conduit_hpc.table.outputs import create_outputs
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.rules import Limiter, Sampler, Uniform, View
from conduit_hpc.table.schema import Row, Schema
from conduit_hpc.table.shard import Identity
from conduit_hpc.table.shard_table import ShardTable
from conduit_hpc.table.shards import make_shard, tiers_that_fit
from conduit_hpc.table.spec import TableSpec, Transform


class Table(ShardTable):
    """A replay buffer or queue in this process, safe to call from several threads.

    Without `fields`, the first row fixes them. On a GPU, rows spill to the host rather than take the
    `reserve`, which is a share of the free memory or a number of bytes. `load` fills it from a file.
    """

    def __init__(
        self,
        capacity: int,
        *,
        fields: Row | None = None,
        sampler: Sampler = Uniform(),  # noqa: B008 (immutable)
        limiter: Limiter | None = None,
        view: View | None = None,
        batch_size: int | None = None,
        max_staleness: int | None = None,
        transform: Transform | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
        reserve: float = 0.25,
        load: str | os.PathLike[str] | None = None,
    ) -> None:
        spec = TableSpec(capacity, sampler, limiter, view, batch_size, max_staleness, transform)
        memory = memory_on(device)
        self._reserve = real_number("reserve", reserve)
        self._seed = np.random.SeedSequence(
            None if seed is None else whole_number("seed", seed, least=0, bits=128)
        )
        super().__init__(spec, memory, row_ids.new_tag(self._seed, self))
        self._eras = [row_ids.Era(0, 1)]
        self._first_seed: int | None = None  # from a `reseed` before the first row
        if load is not None:
            from conduit_hpc.table.saving import loading

            fields = fields or loading.fields_in(load, view is not None)
        if fields is not None:
            self._allocate(Schema.declared(fields))
            if load is not None:
                loading.load(load, self._sink, spec, [spec.capacity], 0)
                if len(self):
                    self._writer_threads.mark_loaded()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all but the transform to an HDF5 file. Other threads' calls wait meanwhile."""
        self._check_readable()
        self._lock.run(self._save_locked, Path(path).expanduser())

    def _save_locked(self, path: Path) -> None:
        from conduit_hpc.table.saving import settings, single

        entry = {
            "settings": settings.describe(self._spec, self._schema),
            "capacities": [self.capacity],
            "tag": self._tag,
            "eras": self._eras,
            "sampled": self._sampled,
            "version": self._version,
            "seed": self._seed.entropy,
        }
        single.save_table(path, self._sink if self._schema else None, entry)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        transform: Transform | None = None,
        device: str | torch.device = "cpu",
        reserve: float = 0.25,
    ) -> "Table":
        """The table that `save` wrote, or the one of this `name` in a job's checkpoint."""
        from conduit_hpc.table.saving import restoring, settings
        from conduit_hpc.table.saving.saved import Checkpoint

        with closing(Checkpoint(Path(path).expanduser())) as checkpoint:
            saved = checkpoint.table(name)
            entry, arguments = saved.entry, settings.arguments(saved.settings)
            if saved.settings["transform"] and transform is None:
                raise ValueError(
                    f"the table in '{path}' had a transform, which no file can hold: pass it again"
                )
            if "runs" in entry:  # A job's queue also has rows that wait to get in.
                arguments["capacity"] = max(arguments["capacity"], sum(saved.sizes))
            fields, seed = arguments.pop("fields"), entry["seed"]
            table = cls(**arguments, transform=transform, device=device, seed=seed, reserve=reserve)
            table._tag, table._sampled = entry["tag"], entry["sampled"]
            row_ids.hold_tag(table._tag, table)
            if fields:
                table._allocate(Schema.declared(fields))
                table._eras, _ = restoring.restore(
                    table._sink, table._spec, saved, [table.capacity], 0, resumes=True
                )
            if len(table):
                table._writer_threads.mark_loaded()
            table.version = entry["version"]
            if len(checkpoint.files) == 1:
                checkpoint.verify()
        return table

    def to_bytes(self) -> bytes:
        """What `save` writes, for frameworks that keep a buffer within files of their own."""
        with TemporaryDirectory() as folder:
            self.save(path := Path(folder, "table.h5"))
            return path.read_bytes()

    @classmethod
    def from_bytes(cls, content: bytes, **options: Any) -> "Table":
        with TemporaryDirectory() as folder:
            (path := Path(folder, "table.h5")).write_bytes(content)
            return cls.load(path, **options)

    @property
    def device(self) -> torch.device:
        return self._memory.device

    @property
    def version(self) -> int:
        """The policy version that writes carry by default and that staleness is measured from.

        With a staleness bound, a write of a newer version raises it.
        """
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        version = whole_number("version", version, least=self._version)
        self._check_writable()
        self._lock.run(run_to_completion, self._judge, version)

    def __repr__(self) -> str:
        fields = list(self._schema.fields) if self._schema else None
        rows = f"{len(self):,}/{self.capacity:,} rows"
        return f"<Table of {rows} on {self.device}, {self._spec.sampler}, {fields}>"

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` would return without waiting."""
        return self._lock.run(self._can_draw, self._spec.check_batch_size(batch_size))

    def get_ids(self, write_indices: Any) -> torch.Tensor:
        """The ids of the rows with these indices in write order, from 0 to `inserted` - 1."""
        indices = vector("write_indices", write_indices, np.int64)
        return torch.from_numpy(self._lock.run(self._get_ids_locked, indices))

    def get_ring_rows(self, positions: Any, origin: int = 0, *, fields: Iterable[str] | None = None) -> Batch:
        """`get` by ring position: the row with write index n is at `(n - origin) % capacity`."""
        if self._fork_guard.is_inherited:
            self._check_readable()
        if fields is not None:
            fields = (fields,) if isinstance(fields, str) else tuple(fields)
        positions = vector("positions", positions, np.int64)
        return self._lock.run(self._read_ring_rows, positions, operator.index(origin), fields)

    def reseed(self, seed: int) -> None:
        """Restart the random stream of `sample`. Equal seeds select the same rows of equal tables."""
        seed = whole_number("seed", seed, least=0)
        self._lock.run(self._reseed_locked, seed)

    def _get_ids_locked(self, indices: Int64s) -> Int64s:
        if not len(indices):
            return indices
        if indices.view(np.uint64).max() >= self.inserted:  # A negative index is large as an unsigned one.
            raise ValueError(
                f"write_indices must be from 0 to inserted - 1 = {self.inserted - 1}, "
                f"got {indices.min()} to {indices.max()}"
            )
        shard = self._sink
        if shard.copies:
            raise TypeError("get_ids needs rows in write order, and this table has moved some: use scan()")
        ids = shard.names.of(np.maximum(indices, shard.oldest) if shard.names.inherited.size else indices)
        ids[indices < shard.oldest] = row_ids.NO_ID
        return ids

    def _reseed_locked(self, seed: int) -> None:
        if self._schema:
            draws.reseed_state(self._sink.random, seed)
        else:
            self._first_seed = seed

    def _allocate(self, schema: Schema) -> None:
        spec, memory = self._spec, self._memory
        self._recipe = Recipe(schema, spec)
        tiers = tiers_that_fit(spec, schema, memory, self._reserve)
        self._sink = make_shard(spec, schema, tiers, memory, Identity(self._seed, self._tag), self._reserve)
        self._outputs = create_outputs(self._recipe, memory)
        if self._first_seed is not None:
            draws.reseed_state(self._sink.random, self._first_seed)
        self._sink.expire(spec.oldest_allowed(self._version))
        self._schema = schema
