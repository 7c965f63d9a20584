"""Tests that start Ray are collected only under loopback.sh: `make test-rllib` and `make test-verl`."""

import os
from pathlib import Path

import pytest

IS_SHUT_IN = (
    os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    and (Path.home() / "ray_bootstrap_config.yaml").exists()
)
collect_ignore = [] if IS_SHUT_IN else ["test_rllib.py", "test_verl.py"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert IS_SHUT_IN, "run this through loopback.sh"
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ray"))
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=8,
            object_store_memory=2**28,
            log_to_driver=False,
        )
        yield
        ray.shutdown()
