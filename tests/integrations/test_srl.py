"""Against a checkout of openpsi-project/srl, named in SRL_PATH. It needs Python 3.10."""

import os
import sys
import time

import numpy as np
import pytest

import conduit_hpc as conduit
from conduit_hpc.integrations import srl

if "SRL_PATH" not in os.environ:
    pytest.skip("needs SRL_PATH", allow_module_level=True)
sys.path.append(os.environ["SRL_PATH"])

import base.buffer
from api.trainer import SampleBatch
from base.namedarray import NamedArray, flatten
from distributed.system import sample_stream


def sample(number):
    return SampleBatch(
        obs=NamedArray(image=np.full((5, 4, 4), number, np.uint8), unused=None),
        on_reset=np.arange(5, dtype=np.uint8)[:, None],
        reward=np.full((5, 1), number / 2, np.float32),
        policy_name=np.full((5, 1), "default"),
        policy_version_steps=np.full((5, 1), number),
    )


def leaves(batch):
    kept = {name: value for name, value in flatten(batch) if "timestamp" not in name}
    return {name: None if value is None else (value.dtype, value.tolist()) for name, value in kept.items()}


def test_the_trainer_gets_the_batches_that_srls_own_buffer_makes(tmp_path, monkeypatch):
    stock = base.buffer.make_buffer("priority_queue", batch_size=3, reuses=2)
    for module, name in [
        (base.buffer, "make_buffer"),
        (sample_stream, "make_producer"),
        (sample_stream, "make_consumer"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name))
    with conduit.serve(srl.job(sample(0), 3) | {"output": tmp_path}) as address:
        srl.install(address)
        producer, consumer = (
            sample_stream.make_producer("train", worker_info=None),
            sample_stream.make_consumer("train"),
        )
        ours = base.buffer.make_buffer("priority_queue", batch_size=3, reuses=2, max_size=16)
        for first in (0, 3, 6):
            assert ours.empty()
            for number in range(first, first + 3):
                producer.post(sample(number))
                stock.put(sample(number))
            producer.flush()
            while ours.empty():
                time.sleep(0.005)
            assert consumer.consume_to(ours, max_iter=1024) == 3
            for _ in range(2):
                got, want = ours.get(), stock.get()
                assert leaves(got.sample) == leaves(want.sample) and got.sample.obs.image.flags.c_contiguous
                assert (got.reuses, got.reuses_left, len(got)) == (want.reuses, want.reuses_left, len(want))
        del producer
        other = sample_stream.make_producer("another policy's", worker_info=None)
        for number in range(3):
            other.post(sample(number))
        with pytest.raises(RuntimeError, match="several streams"):
            ours.get()
