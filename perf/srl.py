"""SRL's own sample stream and buffer against ours: the time in their calls, for one batch of 32 samples.

Run it on Python 3.10, with a checkout of SRL on PYTHONPATH. Its stream is ZeroMQ over loopback.
"""

import socket
import time
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import conduit_hpc as conduit
from conduit_hpc.integrations import srl
from perf.report import number, show, spread, verdict

BATCH, REPEATS, PAUSE_SECONDS = 32, 7, 0.1
BURST = 8  # SRL's sender blocks once 10 samples wait.
OBSERVATIONS = {
    "64 steps of 376 floats": ((64, 376), "float32"),
    "64 Atari stacks": ((64, 4, 84, 84), "uint8"),
}


def _turn(sample: Any, producer: Any, consumer: Any, buffer: Any) -> tuple[float, float]:
    """Milliseconds in the actors' calls and in the trainer's. What happens between calls is free."""
    posting = taking = 0.0
    for _ in range(BATCH // BURST):
        start = time.perf_counter()
        for _ in range(BURST):
            producer.post(sample)
        producer.flush()
        posting += time.perf_counter() - start
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        consumer.consume_to(buffer, max_iter=1024)
        taking += time.perf_counter() - start
    start = time.perf_counter()
    while buffer.empty():
        consumer.consume_to(buffer, max_iter=1024)
    buffer.get()
    return 1e3 * posting, 1e3 * (taking + time.perf_counter() - start)


def main() -> None:
    from api.trainer import SampleBatch
    from base.buffer import PriorityQueueBuffer
    from base.namedarray import NamedArray
    from distributed.system.sample_stream import IpSampleConsumer, IpSampleProducer

    rows = []
    for name, form in OBSERVATIONS.items():
        flags = {key: np.zeros((64, 1), np.float32) for key in ("on_reset", "done", "reward")}
        sample = SampleBatch(obs=NamedArray(obs=np.ones(*form)), **flags)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = f"127.0.0.1:{probe.getsockname()[1]}"
        stock = (
            IpSampleProducer(place, "pickle_dict"),
            IpSampleConsumer(place),
            PriorityQueueBuffer(batch_size=BATCH),
        )
        with (
            TemporaryDirectory() as folder,
            conduit.serve(srl.job(sample, BATCH, batches=2) | {"output": folder}) as address,
        ):
            ours = srl.Producer(address), srl.Consumer(), srl.Buffer(address)
            turns = [(_turn(sample, *stock), _turn(sample, *ours)) for _ in range(2 * REPEATS)][REPEATS:]
        for side, part in [("trainer", slice(1, 2)), ("actors and trainer", slice(2))]:
            theirs, mine = ([sum(turn[arm][part]) for turn in turns] for arm in range(2))
            falls = [1 - b / a for a, b in zip(theirs, mine, strict=True)]
            rows.append(
                [
                    name,
                    side,
                    number(median(theirs)),
                    number(median(mine)),
                    spread(falls, "{:.0%}"),
                    verdict(median(falls) >= 0.9),
                ]
            )
    show("SRL: exposed ms a batch", ["", "", "stock", "ours", "fall", "90%"], rows)


if __name__ == "__main__":
    main()
