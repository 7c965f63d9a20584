"""Flashbax's item buffers: jitted, with the state donated so that writes happen in place."""

from functools import partial
from typing import Any

import jax
import numpy as np
from flashbax.buffers.item_buffer import make_item_buffer
from flashbax.buffers.prioritised_item_buffer import make_prioritised_item_buffer
from flashbax.buffers.trajectory_buffer import make_trajectory_buffer
from flashbax.buffers.trajectory_queue import make_trajectory_queue

from perf.buffer import Buffer, Setup
from perf.workloads import ALPHA, BETA, ENVS, EPISODE, EPS, LENGTH, unstack

# Every call is awaited, so handing it to another thread would only add latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class Flashbax(Buffer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        (example,) = unstack(self.workload.rows(1))
        # JAX would otherwise store 64-bit fields in 32 bits.
        jax.config.update("jax_enable_x64", any(value.itemsize == 8 for value in example.values()))
        make = make_item_buffer
        if setup.prioritized:
            make = partial(make_prioritised_item_buffer, priority_exponent=ALPHA)
        buffer = make(self.capacity, self.batch, self.batch, add_batches=True)

        def draw(state: Any, key: jax.Array) -> Any:
            key, subkey = jax.random.split(key)
            batch = buffer.sample(state, subkey)
            if not setup.prioritized:
                return key, batch.experience
            weights = batch.probabilities**-BETA
            return key, batch.experience, batch.indices, weights / weights.max()

        in_place = partial(jax.jit, donate_argnums=0)
        self._draw = jax.jit(draw)
        self._add = in_place(make(self.capacity, self.batch, self.batch).add)
        self._extend = in_place(buffer.add)
        self._update = in_place(lambda state, ids, new: buffer.set_priorities(state, ids, new + EPS))
        self.state = jax.jit(buffer.init)(example)
        self.key = jax.random.PRNGKey(0)

    def convert_array(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array)

    def add(self, row: Any) -> None:
        self._commit(self._add(self.state, row))

    def extend(self, rows: Any) -> None:
        self._commit(self._extend(self.state, rows))

    def sample(self) -> Any:
        self.key, *batch = self._draw(self.state, self.key)
        self.key.block_until_ready()  # a computation's outputs become ready together
        return batch

    def sample_and_update(self, priorities: jax.Array) -> Any:
        batch, ids, weights = self.sample()
        self._commit(self._update(self.state, ids, priorities))
        return batch, weights

    def _commit(self, state: Any) -> None:
        self.state = state
        state.current_index.block_until_ready()


class Queue(Flashbax):
    """Two calls, as a writer and a reader would make."""

    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        rows = self.workload.rows(self.batch)
        jax.config.update("jax_enable_x64", any(column.itemsize == 8 for column in rows.values()))
        queue = make_trajectory_queue(self.capacity, 1, self.batch, self.batch)
        self._extend, self._take = (jax.jit(call, donate_argnums=0) for call in (queue.add, queue.sample))
        self._rows = self.convert_rows({name: column[None] for name, column in rows.items()})
        self.state = jax.jit(queue.init)({name: column[0] for name, column in rows.items()})

    def fill(self) -> None:
        """Its `init` has written every page."""

    def sample(self) -> Any:
        self.state, batch = self._take(self._extend(self.state, self._rows))
        self.state.read_index.block_until_ready()
        return batch


class Episodes(Flashbax):
    """Its windows run on across episodes' ends, and have one observation fewer than ours."""

    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        self._buffer = make_trajectory_buffer(
            ENVS, self.batch, LENGTH, 1, LENGTH, max_length_time_axis=self.capacity // ENVS
        )
        steps = self.workload.rows(ENVS * EPISODE) | {"done": np.zeros(ENVS * EPISODE, bool)}
        self._episodes = {
            name: column.reshape(ENVS, EPISODE, *column.shape[1:]) for name, column in steps.items()
        }

        def draw(state: Any, key: jax.Array) -> Any:
            key, subkey = jax.random.split(key)
            return key, self._buffer.sample(state, subkey).experience

        self._draw, self.key = jax.jit(draw), jax.random.PRNGKey(0)
        self.state = jax.jit(self._buffer.init)({name: column[0] for name, column in steps.items()})

    def fill(self) -> None:
        add = jax.jit(self._buffer.add, donate_argnums=0)
        for _ in range(0, self.capacity, ENVS * EPISODE):
            self._commit(add(self.state, self._episodes))
