"""What a draw records about its rows, and the random numbers behind it."""

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.native import direct, inline, kernel
from conduit_hpc.table.store import CAPACITY, Layout, address_of_slot

# A draw is an int64 matrix with a column for each row, and these lines. MASS holds float64 bits.
ID, VERSION, MASS, SLOT, ADDRESS = range(5)
LINES, BATCH_LINES = 5, 3  # A batch keeps the first few.

_ONE = int(np.float64(1).view(np.int64))


def random_state(seed: np.random.SeedSequence) -> NDArray[np.uint64]:
    return seed.generate_state(3, np.uint64).astype(np.uint64)


def reseed_state(state: NDArray[np.uint64], seed: int) -> None:
    """Restart the stream from a seed below 2**63, without the 10 µs that a SeedSequence takes."""
    state[:] = (seed * 0xD1342543DE82EF95 % 2**64, 0x9E3779B97F4A7C15, seed)


@inline
def uniform(state: NDArray[np.uint64]) -> float:
    """A float in [0, 1) from SplitMix64, with its own odd step so that no stream is another one shifted."""
    state[0] += state[1] | np.uint64(1)
    bits = state[0] ^ state[2]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inline
def below(state: NDArray[np.uint64], limit: int) -> int:
    return min(int(uniform(state) * limit), limit - 1)


@kernel("float64[::1](uint64[::1], int64)")
def uniforms(state: NDArray[np.uint64], count: int) -> Floats:
    values = np.empty(count)
    for i in range(count):
        values[i] = uniform(state)
    return values


@direct
@kernel("void(int64[:, ::1], uint64[::1], int64, int64, int64)")
def pick_uniformly(
    draw: Int64s, state: NDArray[np.uint64], removed_count: int, write_count: int, capacity: int
) -> None:
    row_count = min(write_count - removed_count, capacity)
    first_slot = removed_count % capacity if row_count < capacity else 0
    for i in range(draw.shape[1]):
        slot = first_slot + below(state, row_count)
        draw[SLOT, i] = slot if slot < capacity else slot - capacity


@kernel("void(int64[::1], uint64[::1])")
def shuffle(slots: Int64s, state: NDArray[np.uint64]) -> None:
    for i in range(len(slots) - 1, 0, -1):
        other = below(state, i + 1)
        slots[i], slots[other] = slots[other], slots[i]


@direct
@kernel("void(int64[:, ::1], UniTuple(int64, 5), int64[::1], int64, int64, int64, boolean)")
def label(
    draw: Int64s,
    layout: Layout,
    versions: Int64s,
    inserted: int,
    first_id: int,
    shards: int,
    has_masses: bool,
) -> None:
    """Fills in the rest, from the picked slots. Empty `versions` stand for zeros."""
    head = inserted % layout[CAPACITY]
    for i in range(draw.shape[1]):
        slot = draw[SLOT, i]
        serial = inserted - head + slot - (layout[CAPACITY] if slot >= head else 0)
        draw[ID, i], draw[ADDRESS, i] = first_id + serial * shards, address_of_slot(layout, slot)
        draw[VERSION, i] = versions[slot] if versions.size else 0
        if not has_masses:
            draw[MASS, i] = _ONE


@direct
@kernel("float32[::1](int64[:, ::1], float64, float64)")
def weights(draw: Int64s, least_mass: float, beta: float) -> NDArray[np.float32]:
    masses, result = draw[MASS].view(np.float64), np.ones(draw.shape[1], np.float32)
    for i in range(len(masses) if beta else 0):
        ratio = least_mass / masses[i]
        result[i] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
    return result
