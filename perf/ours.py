"""conduit_hpc, through its public names: a Table in this process, or a client's view of a job's table."""

import time
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import conduit_hpc as conduit
from perf.buffer import Buffer, Setup
from perf.worker import Worker
from perf.workloads import ALPHA, BETA, ENVS, EPISODE, EPS, FRAMES, GAMMA, LENGTH, N_STEP, RAGGED, Rows, cut


class Conduit(Buffer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.table = self.make_table()

    def make_table(self) -> Any:
        sampler = conduit.Prioritized(ALPHA, BETA, EPS) if self.setup.prioritized else conduit.Uniform()
        return conduit.Table(self.capacity, sampler=sampler, device=self.setup.device, seed=0)

    def convert_array(self, array: np.ndarray) -> Any:
        return torch.as_tensor(array) if self.workload.tensors else array

    def add(self, row: Rows) -> None:
        self.table.add(row)

    def extend(self, rows: Rows) -> None:
        self.table.extend(rows)

    def sample(self) -> Any:
        return self.table.sample(self.batch)

    def sample_and_update(self, priorities: np.ndarray) -> Any:
        batch = self.table.sample(self.batch)
        weights = batch.weights
        self.table.update_priorities(batch.ids, priorities)
        return batch, weights


class Episodes(Conduit):
    def make_table(self) -> Any:
        is_sequences = self.setup.view == "sequences"
        view = conduit.Sequences(LENGTH) if is_sequences else conduit.Transitions(N_STEP, GAMMA, FRAMES)
        return conduit.Table(self.capacity, view=view, device=self.setup.device, seed=0)

    def fill(self) -> None:
        writer, step = self.table.writer(ENVS), self.workload.rows(ENVS)
        for count in range(1, self.capacity // ENVS + 1):
            writer.add(step, truncated=count % EPISODE == 0, final_obs=step["obs"])


class Queue(Conduit):
    def make_table(self) -> Any:
        return conduit.Table(self.capacity, sampler=conduit.Fifo())

    def fill(self) -> None:
        self._rows = self.convert_rows(self.workload.rows(self.batch))
        for _ in range(0, self.capacity, self.batch):  # once round, so that its pages are there
            self.sample()

    def sample(self) -> Any:
        self.table.extend(self._rows)
        return self.table.sample(self.batch)


class Epochs(Conduit):
    def make_table(self) -> Any:
        return conduit.Table(self.capacity, sampler=conduit.Epochs(10**9), seed=0)

    def extend(self, rows: Rows) -> None:
        self.table.extend({name: column[: self.capacity - len(self.table)] for name, column in rows.items()})


class Ragged(Conduit):
    def make_table(self) -> Any:
        fields = self.workload.spec
        return conduit.Table(
            self.capacity, fields=fields | {RAGGED: fields[RAGGED] | {"ragged": True}}, seed=0
        )

    def convert_rows(self, rows: Rows) -> Any:
        return super().convert_rows(rows) | {RAGGED: [*map(self.convert_array, cut(rows[RAGGED]))]}

    def convert_row(self, row: Rows) -> Any:
        return super().convert_rows(row | {RAGGED: cut(row[RAGGED][None])[0]})


class Client(Conduit):
    def __init__(self, plane: Any, setup: Setup) -> None:
        self.plane = plane
        super().__init__(replace(setup, device=str(plane.device)))

    def make_table(self) -> Any:
        return self.plane.table("replay")

    def sample(self) -> Any:
        return self.table.sample()

    def flush(self) -> None:
        self.table.flush()


class Guest(Client):
    """It starts owners of its own, and attaches to them from outside MPI."""

    def __init__(self, setup: Setup) -> None:
        self._output = TemporaryDirectory()
        job = {"output": self._output.name, "learners": {"device": "cpu"}}
        self._address = conduit.serve(job | {"tables": {"replay": setup.workload.table}})
        super().__init__(conduit.connect(self._address), setup)

    def close(self) -> None:
        self._address.close()


def actor(plane: Any) -> None:
    if plane.rank == 0:
        Worker(partial(Client, plane)).serve(plane.params["actor"])
    while plane.rank and plane.running:
        time.sleep(0.5)


def learner(plane: Any) -> None:
    Worker(partial(Client, plane)).serve(plane.params["learner"])
