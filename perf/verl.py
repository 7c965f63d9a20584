"""Putting and getting a GRPO batch through TransferQueue, with its SimpleStorage and with our backend.

It starts Ray, so run it as `make bench-verl`. A process has one backend, so each turn is a process.
"""

import json
import os
import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

from perf import ROOT
from perf.report import number, show, spread, verdict

SIZES = {
    "256 responses of 1,024 tokens": (256, 1024),
    "1,024 of 8,192": (1024, 8192),
}  # at most, and half on average
BACKENDS, REPEATS = ("SimpleStorage", "Conduit"), 3


def _turn(backend: str) -> dict[str, float]:
    import ray
    import torch
    import transfer_queue as tq
    from omegaconf import OmegaConf
    from tensordict import TensorDict

    import conduit_hpc.integrations.verl  # noqa: F401

    ray.init(address="local", include_dashboard=False, num_cpus=8, object_store_memory=2**28)
    tq.init(OmegaConf.create({"backend": {"storage_backend": backend}}))
    milliseconds = {}
    for name, (rows, most) in SIZES.items():
        torch.manual_seed(0)
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(1, most, [rows]).cumsum(0)])
        dtypes = dict.fromkeys(["input_ids", "responses", "position_ids", "response_mask"], torch.int64)
        dtypes |= dict.fromkeys(["rollout_log_probs", "rm_scores"], torch.float32)
        columns = {
            key: torch.nested.nested_tensor_from_jagged(torch.ones(offsets[-1], dtype=dtype), offsets)
            for key, dtype in dtypes.items()
        }
        batch, keys, times = TensorDict(columns, rows), list(map(str, range(rows))), []
        for _ in range(6):
            start = time.perf_counter()
            tq.kv_batch_put(keys, "train", batch)
            got = tq.kv_batch_get(keys, "train")
            assert all(column.values().sum() > 0 for column in got.values())  # which reads every page
            times.append(1e3 * (time.perf_counter() - start))
            tq.kv_clear(keys, "train")
        milliseconds[name] = median(times[1:])
    tq.close()
    return milliseconds


def main() -> None:
    turns: dict[str, list[dict[str, float]]] = {backend: [] for backend in BACKENDS}
    for backend in BACKENDS * REPEATS:
        output = subprocess.run(
            [sys.executable, "-m", "perf.verl", backend], cwd=ROOT, check=True, stdout=subprocess.PIPE
        ).stdout
        turns[backend].append(json.loads(next(line for line in output.splitlines() if line.startswith(b"{"))))
    rows = []
    for name in SIZES:
        stock, ours = ([turn[name] for turn in turns[backend]] for backend in BACKENDS)
        ratios = [a / b for a, b in zip(stock, ours, strict=True)]
        rows.append(
            [name, number(median(stock)), number(median(ours)), spread(ratios), verdict(median(ratios) >= 4)]
        )
    show("TransferQueue: ms to put and get six columns", ["", *BACKENDS, "ratio", "4x"], rows)


if __name__ == "__main__":
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        sys.exit("run it as `make bench-verl`, which keeps Ray off the network")
    if sys.argv[1:]:
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            print(json.dumps(_turn(sys.argv[1])), flush=True)
    else:
        main()
