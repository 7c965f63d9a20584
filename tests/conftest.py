"""`--device cuda` runs the whole suite on device memory."""

import functools
import gc

import mpi4py
import pytest
from hypothesis import settings

# Started in this process, Open MPI would mark every command that a test runs as one of its ranks.
mpi4py.rc.initialize = False
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where tables keep their rows")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs only with --device cuda")
    config.addinivalue_line("markers", "host: runs only with --device cpu")


def pytest_collection_modifyitems(config, items):
    marker, needed = ("host", "cpu") if config.getoption("device") == "cuda" else ("gpu", "cuda")
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=f"needs --device {needed}"))


def pytest_runtest_teardown():
    gc.unfreeze()  # A command that ran in this process took it for its own.


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def make_table(device):
    """`Table`, seeded and on the device under test."""
    from conduit_hpc import Table

    return functools.partial(Table, device=device, seed=0)


@pytest.fixture
def four_threads():
    """Lets large host gathers use helper threads, however few cores there are."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)
