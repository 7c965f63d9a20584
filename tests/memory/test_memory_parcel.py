import threading
import time

import numpy as np
import pytest

from conduit_hpc.transport import parcel


def test_a_late_reader_never_sees_the_next_filling():
    packer = parcel.Packer()
    with packer.parcel({"x": np.zeros((1, parcel.KEPT_BYTES), np.uint8)}, 1) as first:
        parcel.Parcel(first)
    with packer.parcel({"x": np.ones((1, parcel.KEPT_BYTES), np.uint8)}, 1) as second:
        assert second.inode == first.inode
        assert parcel.Parcel(second).cells("x", np.zeros(1, int)).cell(0).all()
    with pytest.raises(FileNotFoundError):
        parcel.Parcel(first)


def test_an_idle_writer_lets_go_of_its_files(monkeypatch):
    monkeypatch.setattr(parcel, "KEPT_SECONDS", 0.2)
    packer, threads = parcel.Packer(), threading.active_count()
    with packer.parcel({"x": np.zeros((1, parcel.KEPT_BYTES), np.uint8)}, 1) as label:
        pass
    assert threading.active_count() == threads
    with pytest.raises(FileNotFoundError):
        for _ in range(600):
            label.open().close()
            time.sleep(0.05)
