"""The views, as arithmetic on links: which places make up each drawn window, and what is computed for it.

Each kernel fills in a script as `recipe.py` lays it out. Walks go a step at a time for the whole batch,
which lets their cache misses overlap.
"""

import numpy as np

from conduit_hpc.memory import native
from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import inline, kernel
from conduit_hpc.table.links import ENDS_TERMINATED, ENDS_TRUNCATED, NEXT, PREVIOUS, Links
from conduit_hpc.table.store import NOWHERE

_at = np.uint64  # Unsigned indices spare Numba its check for negative ones.


@inline
def _prefetch(links: Links, slot: int) -> None:
    native.prefetch(links.ctypes.data + 16 * slot)


@native.direct
@kernel("void(int32[:, ::1], int64[::1], int64, float64, int64, boolean, int64[::1])")
def transitions(
    links: Links, slots: Int64s, n_step: int, gamma: float, frames: int, wide_reward: bool, script: Int64s
) -> None:
    count, capacity, newest = len(slots), len(links), frames - 1
    stacks = script[: 2 * count * frames]  # obs, then next_obs
    rest = script[2 * count * frames :].reshape(3, count)
    returns, discounts, ahead = np.zeros(count), rest[2].view(np.float32), slots.copy()
    neighbours, rewards = links.reshape(-1), links.reshape(-1).view(np.float64)
    for slot in slots:
        _prefetch(links, slot)
    weight = 1.0
    for _ in range(n_step):
        for i in range(count):
            place = ahead[i]
            if place < capacity:
                returns[i] += weight * rewards[_at(2 * place + 1)]
                after = neighbours[_at(4 * place + NEXT)]
                discounts[i] = 0 if after == ENDS_TERMINATED else weight * gamma
                ahead[i] = after if after >= 0 else capacity + place
                _prefetch(links, after)
        weight *= gamma
    firsts, wide, narrow = rest[0], rest[1].view(np.float64), rest[1].view(np.float32)
    for i in range(count):
        firsts[i] = slots[i]
        stacks[_at(i * frames + newest)], stacks[_at((count + i) * frames + newest)] = slots[i], ahead[i]
        if wide_reward:
            wide[i] = returns[i]
        else:
            narrow[i] = returns[i]
    for frame in range(newest, 0, -1):
        for at in range(frame, len(stacks), frames):
            place = stacks[_at(at)]
            before = place - capacity if place >= capacity else neighbours[_at(4 * place + PREVIOUS)]
            stacks[_at(at - 1)] = before if before >= 0 else place
            _prefetch(links, before)


@native.direct
@kernel("void(int32[:, ::1], int64[::1], int64, int64[::1])")
def sequences(links: Links, slots: Int64s, length: int, script: Int64s) -> None:
    count, capacity = len(slots), len(links)
    obs, steps = script[: count * (length + 1)], script[count * (length + 1) : count * (2 * length + 1)]
    script[count * (2 * length + 1) :] = 0
    flags, neighbours = script[count * (2 * length + 1) :].view(np.uint8).reshape(3, -1), links.reshape(-1)
    mask, terminated, truncated = flags[0], flags[1], flags[2]
    for i in range(count):
        obs[_at(i * (length + 1))] = slots[i]
        _prefetch(links, slots[i])
    # Few enough windows at a time for their lines of the script to stay in cache.
    for first in range(0, count, 32):
        for t in range(length):
            for i in range(first, min(first + 32, count)):
                step, seen, following = (
                    _at(i * length + t),
                    _at(i * length + t + i),
                    _at(i * length + t + i + 1),
                )
                place = obs[seen]
                if _at(place) >= _at(capacity):
                    steps[step] = obs[following] = NOWHERE
                    continue
                after = neighbours[_at(4 * place + NEXT)]
                _prefetch(links, after)
                steps[step], obs[following], mask[step] = place, after, 1
                if after < 0:
                    obs[following] = capacity + place
                    terminated[step], truncated[step] = after == ENDS_TERMINATED, after == ENDS_TRUNCATED
