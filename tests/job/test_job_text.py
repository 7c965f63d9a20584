"""Text fields in a job whose rows cross between two owners."""

import pytest
import torch
from job_harness import LAUNCH, mpiexec, save
from table.test_table_text import (
    BYTE_STRINGS,
    STRINGS,
    TEXT_FIELDS,
    assert_sequences_have_text,
    assert_text_matches_index,
    make_rows,
    write_episodes,
)

from conduit_hpc import Table

STEP_FIELDS = {
    "obs": {"mission": {"dtype": "str", "shape": [16]}, "position": {"dtype": "float32"}},
    "action": {"dtype": "int64"},
    "reward": {"dtype": "float32"},
    "note": {"dtype": "bytes", "shape": [3]},
}
SHORT_TEXT_TABLE = {"capacity": 8, "batch_size": 2, "fields": {"text": {"dtype": "str", "shape": [12]}}}
TABLES = {
    "replay": {"capacity": 32, "batch_size": 8, "fields": TEXT_FIELDS},
    "queue": {"capacity": 32, "batch_size": 4, "fields": TEXT_FIELDS, "sampler": "fifo"},
    "steps": {
        "capacity": 64,
        "batch_size": 8,
        "fields": STEP_FIELDS,
        "view": {"kind": "sequences", "length": 4},
    },
    "tokenized": SHORT_TEXT_TABLE | {"transform": "test_job_text:tokenize_words"},
    "parsed": SHORT_TEXT_TABLE | {"transform": "test_job_text:parse_suffix"},
}
SHORT_TEXT = "a b c d e=é"


def tokenize_words(batch):
    words = [text.split() for text in batch["text"]]
    tokens = [torch.tensor([len(word) for word in row], dtype=torch.int64) for row in words]
    return {
        "tokens": torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True),
        "chat": {"prompt": [f"User: {text}\nAssistant:" for text in batch["text"]]},
    }


def parse_suffix(batch):
    """Fails on any placeholder but the empty string."""
    return batch | {"suffix": [text.split("=")[1].encode() if text else b"" for text in batch["text"]]}


def write_text(plane):
    for table in map(plane.table, ("replay", "queue")):
        table.extend(make_rows())
        for index, (prompt, image) in enumerate(zip(STRINGS, BYTE_STRINGS, strict=True)):
            table.add({"index": index, "prompt": prompt, "image": image})
        with pytest.raises(ValueError, match="at most 4,096 bytes"):
            table.add({"index": 0, "prompt": "x" * 4097, "image": b""})
        table.flush()
    write_episodes(plane.table("steps"), "per_environment")
    for table in map(plane.table, ("tokenized", "parsed")):
        table.add({"text": SHORT_TEXT})


def read_text(plane):
    for _ in range(5):
        assert plane.table("parsed").sample() == {"text": [SHORT_TEXT] * 2, "suffix": ["é".encode()] * 2}
        batch = plane.table("tokenized").sample()
        assert batch["tokens"].tolist() == [[1, 1, 1, 1, 3]] * 2
        assert batch["chat"] == {"prompt": [f"User: {SHORT_TEXT}\nAssistant:"] * 2}
        assert_sequences_have_text(plane.table("steps").sample())
    for batch in [plane.table("replay").sample() for _ in range(20)]:  # They outlive their slots.
        assert list(batch) == list(TEXT_FIELDS)
        assert_text_matches_index(batch)
    plane.checkpoint({})
    indices = []
    for batch in plane.table("queue"):
        assert_text_matches_index(batch)
        indices += batch["index"].tolist()
    save(plane, "indices", indices)


def test_text_is_delivered_transformed_and_checkpointed(launch, job_file):
    path = job_file(actor=write_text, learner=read_text, learners=2, owners=2, tables=TABLES)
    job = launch([mpiexec(), "-n", 5, *LAUNCH, path]).succeed()
    first, second = job.wait_for("indices.learner0", "indices.learner1")
    assert sorted(first + second) == sorted([*range(len(STRINGS))] * 2)
    for name in ("replay", "queue"):
        restored = Table.load(job.output, name)
        assert len(restored) == 12
        assert_text_matches_index(restored.sample(12))
    assert_sequences_have_text(Table.load(job.output, "steps").sample())
