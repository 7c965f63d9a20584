"""A channel between a client and its owner, with both ends in this process."""

import os

import numpy as np
import pytest
from table.helpers import fields, rows

from conduit_hpc.plane.quotas import COUNT, SOURCE, enqueue_after_remainder
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.table.recognizer import ANY_ROWS
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.shard import NO_PRIORITIES
from conduit_hpc.transport.channel import Channel, LaneShape
from conduit_hpc.transport.errors import CorruptChannelError
from conduit_hpc.transport.inbox import InboxSpec

SCHEMA = Schema.declared(fields())
INBOX = InboxSpec(schema=SCHEMA, slot_count=8, capacity=8, is_episodic=False, keeps_groups=True)
SHAPES = [LaneShape(inbox=INBOX, delivered=Delivered(SCHEMA), batch_size=4, slots=4, on_device=False)]


def write_rows(inbox, row_count):
    inbox.commit(inbox.try_pack(rows(range(row_count)), ANY_ROWS, inbox.room()), NO_PRIORITIES, 0)


def test_an_owner_rejects_counters_that_two_clients_have_written():
    owner = Channel(SHAPES)
    first_client, second_client = (Channel(SHAPES, owner.path) for _ in range(2))
    inbox = owner.lanes[0].inbox
    write_rows(first_client.lanes[0].inbox, 5)
    inbox.take(inbox.pending())
    write_rows(second_client.lanes[0].inbox, 2)
    with pytest.raises(CorruptChannelError, match="head=2 and tail=5"):
        inbox.pending()

    first_client.mailbox.send(0, bytes(16))
    assert len(list(owner.mailbox.receive())) == 1
    second_client.mailbox._head.set(8)
    with pytest.raises(CorruptChannelError, match="message ring"):
        list(owner.mailbox.receive())


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_its_parents_client_slot():
    owner = Channel(SHAPES)
    client = Channel(SHAPES, owner.path)
    assert client.claim()
    started_read, started_write = os.pipe()
    exit_read, exit_write = os.pipe()
    if not (pid := os.fork()):
        os.write(started_write, b"x")
        os.read(exit_read, 1)
        os._exit(0)
    try:
        os.read(started_read, 1)
        assert not Channel(SHAPES, owner.path).claim()
        del client
        assert Channel(SHAPES, owner.path).claim()
    finally:
        os.write(exit_write, b"x")
        os.waitpid(pid, 0)


def test_a_groups_remainder_enters_first_and_only_the_last_offer_is_cut():
    random = np.random.default_rng(0)
    for turn in range(200):
        offered, room = random.integers(1, 9, (2, 4))
        remainder = np.eye(4, dtype=np.int64)[turn % 4] * random.integers(1, offered[turn % 4] + 1)
        pieces = enqueue_after_remainder(remainder, offered, room, int(random.integers(4)))
        sources = np.repeat(pieces[:, SOURCE], pieces[:, COUNT])
        assert len(sources) == min(offered.sum(), room.sum())
        assert (sources[: remainder.sum()] == turn % 4).all()
        later_runs = np.split(later := sources[remainder.sum() :], np.flatnonzero(np.diff(later)) + 1)
        assert all(len(run) == (offered - remainder)[run[0]] for run in later_runs[:-1])
