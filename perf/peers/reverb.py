"""Reverb at its fastest: the server lives in the learner's process, where sampling bypasses gRPC."""

from functools import cached_property
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
from reverb import structured_writer

from perf.buffer import Buffer, Setup
from perf.workloads import ALPHA, BETA, EPS, Rows, unstack

TABLE = "replay"
IN_FLIGHT = 256  # rows that the writer may be ahead of the server


class Reverb(Buffer):
    max_rows = 20_000

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        fields = self.workload.fields
        table = reverb.Table(
            TABLE,
            sampler=reverb.selectors.Prioritized(ALPHA) if setup.prioritized else reverb.selectors.Uniform(),
            remover=reverb.selectors.Fifo(),
            max_size=self.capacity,
            rate_limiter=reverb.rate_limiters.MinSize(1),
            signature={name: tf.TensorSpec(shape, dtype) for name, (shape, dtype) in fields.items()},
        )
        self.server = reverb.Server([table])
        self.client = self.server.localhost_client()
        # The structured writer makes items in C++; the trajectory writer does so in Python.
        step = structured_writer.create_reference_step(dict.fromkeys(fields))
        pattern = {name: column[-1] for name, column in step.items()}
        self.writer = self.client.structured_writer([structured_writer.create_config(pattern, TABLE)])

    @cached_property
    def batches(self) -> Any:
        dataset = reverb.TrajectoryDataset.from_table_signature(
            self.client.server_address, TABLE, max_in_flight_samples_per_worker=2 * self.batch
        ).batch(self.batch, drop_remainder=True)
        return iter(dataset.prefetch(2) if self.setup.prefetch else dataset)

    def convert_rows(self, rows: Rows) -> list[Rows]:
        return unstack(rows)

    def convert_row(self, row: Rows) -> list[Rows]:
        return [row]

    def extend(self, rows: list[Rows]) -> None:
        for row in rows:
            self.writer.append(row)
        self.writer.flush(block_until_num_items=IN_FLIGHT)

    add = extend

    def sample(self) -> Any:
        return next(self.batches)

    def sample_and_update(self, priorities: np.ndarray) -> Any:
        info, batch = next(self.batches)
        weights = info.probability.numpy() ** -BETA
        updates = dict(zip(info.key.numpy().tolist(), (priorities + EPS).tolist(), strict=True))
        self.client.mutate_priorities(TABLE, updates)
        return batch, weights / weights.max()

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        vars(self).pop("batches", None)
        del self.writer
        self.server.stop()
