"""Random gathers, and what NumPy makes of them."""

import numpy as np

from conduit_hpc.memory.base import IN_ORDER, INLINE, LIST, SOURCE, TARGET, aligned

SOURCE_ROWS = 50


class Gather:
    """Moves fields of `sizes` times `unit` bytes. Every offset and stride is a multiple of `unit`.

    `sources` is "in order", "listed" or, with repeats, gaps and inline values too, "scripted".
    """

    def __init__(self, sizes, count, *, unit=1, sources="listed", seed=0):
        random = np.random.default_rng(seed)

        def gap():
            return int(random.integers(4)) * unit

        self.count, self.target_row = count, int(random.integers(3))
        sizes = [int(size) * unit for size in sizes]
        offsets = np.cumsum([0, *(size + gap() for size in sizes)])
        self._record = record = int(offsets[-1])
        lines = {"in order": 0, "listed": 1, "scripted": 4}[sources]
        self._rows = random.integers(
            -5 * (lines > 1), SOURCE_ROWS, size=lines * count
        )  # Negative ones are gaps.
        self._inline = random.integers(2**62, size=2 * count * (lines > 1))
        self.source = random.integers(
            256, size=record * max(SOURCE_ROWS, count * (not lines)) + 64, dtype=np.uint8
        )
        records = (
            self.source[:-64].reshape(-1, record) if record else np.empty((SOURCE_ROWS + count, 0), np.uint8)
        )

        copies, values, end = [], [], 0
        for index, (size, offset) in enumerate(zip(sizes, offsets, strict=False)):
            line, repeat = (IN_ORDER, 1) if not lines else (1, 3) if lines > 1 and index % 2 else (0, 1)
            rows = self._rows[line * count : (line + repeat) * count] if lines else np.arange(count)
            values.append(records[rows, offset : offset + size] * (rows >= 0)[:, None])
            copies.append([offset, record, aligned(end) + gap(), size + gap(), size, line, repeat])
            end = copies[-1][TARGET] + copies[-1][3] * repeat * (self.target_row + count)
        if lines > 1:
            values.append(self._inline.view(np.uint8)[: 12 * count].reshape(count, 12))
            copies.append([lines, 12, aligned(end), 12, 12, INLINE, 1])
            end = aligned(end) + 12 * (self.target_row + count)
        self._copies = np.array(copies)

        # The target starts as noise, so that a write into a gap or past the end shows.
        self.target = random.integers(256, size=end + 4096, dtype=np.uint8)
        self.expected = self.target.copy()
        for (_, _, target, stride, _, _, repeat), items in zip(copies, values, strict=True):
            start = target + self.target_row * repeat * stride
            np.ndarray(items.shape, np.uint8, self.expected, start, (stride, 1))[:] = items

    def arguments(self, source_address, target_address):
        """Those of `Memory.gather`."""
        copies = self._copies.copy()
        copies[copies[:, LIST] == IN_ORDER, SOURCE] += source_address
        copies[:, TARGET] += target_address
        addresses = np.where(self._rows >= 0, source_address + self._rows * self._record, 0)
        return copies, self.count, np.concatenate([addresses, self._inline]), self.target_row


class Move:
    """Spans of random sizes, each padded to a random room."""

    def __init__(self, unit, most, seed=0):
        random = np.random.default_rng(seed)
        sizes, pads = random.integers(most, size=(2, 20)) * random.integers(2, size=(2, 20)) * unit
        rooms = sizes + pads
        self._spans = np.stack(
            [random.integers(99, size=20) * unit, sizes, np.cumsum(rooms + unit) - rooms, rooms], 1
        )
        self.source = random.integers(256, size=(most + 99) * unit, dtype=np.uint8)
        self.target = random.integers(256, size=rooms.sum() + 99 * unit, dtype=np.uint8)
        self.expected = self.target.copy()
        for source, size, target, room in self._spans:
            self.expected[target : target + room] = np.pad(
                self.source[source : source + size], (0, room - size)
            )

    def spans(self, source_address, target_address):
        return self._spans + np.array([source_address, 0, target_address, 0])
