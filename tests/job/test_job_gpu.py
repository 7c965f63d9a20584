"""The ways to mix host and device. With `--device cuda`, the other layouts keep everything on the GPU."""

import os

import pytest
import torch
from job_data_path import DataPath
from job_suite import on_ranks, table
from table.helpers import map_leaves, numbers_in, rows

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 20_000_000


class Streams(DataPath):
    actors, learners, owners = 1, 2, 2

    @on_ranks(table(1000, batch_size=64))
    def test_a_batch_outlasts_the_kernels_queued_on_it(me, replay):
        me.fill(replay, range(1000))
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()) if me.is_learner else ():
            with torch.cuda.stream(stream):
                copies = []
                for batch in me.batches(replay, 30):
                    copy = {"number": batch["number"].clone()}
                    torch.cuda._sleep(BUSY_CYCLES)
                    copies.append(map_leaves(torch.clone, batch) | copy)
                assert len({tuple(numbers_in(copy)) for copy in copies}) == 30

    @on_ranks(table(64))
    def test_device_input_is_read_in_order_on_the_callers_stream(me, replay):
        if me.plane.device.type == "cuda":
            with torch.cuda.stream(torch.cuda.Stream()):
                source = map_leaves(lambda x: torch.from_numpy(x).cuda(), rows(range(1, 5)))
                torch.cuda._sleep(BUSY_CYCLES)
                written = map_leaves(torch.clone, source)
                replay.extend(written)
                map_leaves(torch.Tensor.zero_, written)
        me.settle(replay)
        assert set(me.pool(me.numbers(replay, 10))) == {1, 2, 3, 4}


class TestHostTablesAndGpuLearners(Streams):
    def settings(self):
        return {"every_table": {"device": "cpu"}}

    def test_the_tables_are_on_the_host(self, job):
        assert "in host memory" in job.text and "in GPU memory" not in job.text


class TestGpuTablesAndCpuLearners(DataPath):
    actors, learners, owners = 1, 2, 2

    def settings(self):
        return {"every_table": {"device": "cuda"}, "learners_with": {"device": "cpu"}}

    def test_the_tables_are_on_the_gpu(self, job):
        assert "in GPU memory" in job.text and "in host memory" not in job.text


class TestSplitTiers(Streams):
    def settings(self):
        return {"every_table": {"split": [[1, 2], [2, 1]]}}

    def test_the_tables_span_both_memories(self, job):
        assert "in GPU and host memory" in job.text


class TestGpuActors(Streams):
    def settings(self):
        return {"actors_with": {"device": "cuda"}}

    @on_ranks()
    def test_every_client_is_on_the_gpu(me):
        assert me.plane.device.type == "cuda"

    def test_rma_is_staged_by_default(self, job):
        assert "RMA staged through the host" in job.text


class TestDeviceRma(Streams):
    def settings(self):
        return {"placement": {"path": "device_rma"}}

    def launcher(self):
        return os.environ.get("CONDUIT_TEST_GPU_MPIEXEC") or pytest.skip("needs CONDUIT_TEST_GPU_MPIEXEC"), {}

    def test_rows_cross_from_gpu_to_gpu(self, job):
        assert "RMA from GPU to GPU" in job.text
        assert self.traffic(job, "test_no_two_batches_share_a_random_stream", "rma_bytes")[1] > 0


class TestDeviceTwoSided(TestDeviceRma):
    def settings(self):
        return {"placement": {"path": "device_two_sided"}}

    def test_rows_cross_from_gpu_to_gpu(self, job):
        assert "two-sided from GPU to GPU" in job.text
