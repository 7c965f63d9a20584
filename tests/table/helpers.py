"""Rows that carry their number in every field, so that a mixed row shows, and checks on batches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from scipy import stats

from conduit_hpc import Fifo, Prioritized, Uniform

PROPORTIONAL = Prioritized(alpha=1, beta=1, eps=0)
SAMPLERS = {"uniform": Uniform(), "prioritized": PROPORTIONAL, "fifo": Fifo()}


def fields(width=3):
    """The declaration of `rows`."""
    return {
        "number": {"dtype": "int64"},
        "obs": {"shape": [width], "dtype": "int32"},
        "info": {"reward": {"dtype": "float32"}, "bytes": {"shape": [3], "dtype": "uint8"}},
    }


def rows(numbers, width=3):
    """Rows for `extend`, or one row for `add` if `numbers` is a single number."""
    number = np.array(numbers, np.int64)
    return {
        "number": number,
        "obs": number[..., None].astype(np.int32) + np.arange(width, dtype=np.int32),
        "info": {
            "reward": number.astype(np.float32),
            "bytes": (number[..., None] >> np.array([0, 8, 16])).astype(np.uint8),
        },
    }


def map_leaves(function, row):
    if isinstance(row, dict):
        return {key: map_leaves(function, value) for key, value in row.items()}
    return function(row)


def numbers_in(batch):
    """The numbers of a batch of `rows`, after checking that every row is whole."""
    got = map_leaves(lambda tensor: tensor.numpy(force=True), batch)
    want = rows(got["number"], got["obs"].shape[1])
    assert np.array_equal(got["obs"], want["obs"])
    assert np.array_equal(got["info"]["reward"], want["info"]["reward"])
    assert np.array_equal(got["info"]["bytes"], want["info"]["bytes"])
    return got["number"].tolist()


def by_number(batch, attribute):
    """A batch's `ids`, `probabilities`, `weights` or `versions`, for each distinct row in it."""
    return dict(zip(numbers_in(batch), getattr(batch, attribute).tolist(), strict=True))


def assert_same_bits(got, want):
    def bits(tensor):
        return tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)

    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert not got.numel() or torch.equal(bits(got), bits(want))


def assert_drawn_in_proportion(numbers, masses):
    """Row `n` has mass `masses[n]`."""
    masses = np.asarray(masses, np.float64)
    counts, drawable = np.bincount(numbers, minlength=len(masses)), masses > 0
    assert not counts[~drawable].any()
    expected = masses[drawable] / masses.sum() * len(numbers)
    assert drawable.sum() == 1 or stats.chisquare(counts[drawable], expected).pvalue > 1e-5


def in_threads(*functions):
    """Runs the functions at once, and returns their results or raises the first of their errors."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]
