"""The real TransferQueue, with the backend that verl loads as a plug-in, and verl's own GRPO advantage."""

import numpy as np
import pytest
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

KEYS = [f"prompt{n // 4}_{n % 4}" for n in range(12)]


@pytest.fixture(scope="module", autouse=True)
def queue(cluster):
    tq.init(OmegaConf.create({"backend": {"storage_backend": "Conduit", "Conduit": {"seats": 4}}}))
    yield
    tq.close()


def jagged(cells):
    return torch.nested.as_nested_tensor(list(cells), layout=torch.jagged)


def rollout(n):
    length = 1 + 3 * n % 7
    fields = {
        "responses": n + torch.arange(length),
        "rm_scores": torch.eye(length)[-1] * (n % 3),
        "turns": torch.tensor(n),
    }
    fields["position_ids"] = torch.arange(3 * length).view(3, length)
    return {name: value[None] for name, value in fields.items()} | {"extra": NonTensorStack({"uid": n // 4})}


@ray.remote
def generate(rollouts):
    import verl  # noqa: F401 (It loads the plug-in.)

    tq.init()
    for key, fields in zip(KEYS, rollouts, strict=True):
        tq.kv_batch_put([key], "train", TensorDict(fields, 1), [{"step": 1}])


def test_a_grpo_step_with_columns_added_overwritten_and_cleared():
    ray.get(generate.remote(list(map(rollout, range(12)))))
    order = np.random.default_rng(0).permutation(12).tolist()
    keys, batch = [KEYS[n] for n in order], tq.kv_batch_get([KEYS[n] for n in order], "train")
    for name in ("responses", "rm_scores", "position_ids"):
        assert batch[name].layout == torch.jagged
        assert [cell.tolist() for cell in batch[name].unbind()] == [
            rollout(n)[name][0].tolist() for n in order
        ]
    assert batch["turns"].tolist() == order and list(batch["extra"]) == [{"uid": n // 4} for n in order]

    rewards, lengths = batch["rm_scores"].to_padded_tensor(0.0), batch["rm_scores"].offsets().diff()
    mask = torch.arange(rewards.shape[1]) < lengths[:, None]
    advantages, _ = compute_grpo_outcome_advantage(
        rewards, mask, np.array([extra["uid"] for extra in batch["extra"]])
    )
    for values in (torch.zeros_like(advantages), advantages):
        columns = {"advantages": jagged(row[:length] for row, length in zip(values, lengths, strict=True))}
        tq.kv_batch_put(keys, "train", TensorDict(columns | {"position_ids": batch["position_ids"]}, 12))
    got = tq.kv_batch_get(KEYS[4:8], "train", ["advantages", "position_ids"])
    scores = torch.tensor([n % 3 for n in range(4, 8)], dtype=torch.float32)
    want = (scores - scores.mean()) / (scores.std() + 1e-6)
    for n, cell, positions, value in zip(
        range(4, 8), got["advantages"].unbind(), got["position_ids"].unbind(), want, strict=True
    ):
        assert torch.allclose(cell, value.expand(1 + 3 * n % 7)) and torch.equal(
            positions, rollout(n)["position_ids"][0]
        )

    tq.kv_clear(KEYS, "train")
    assert not tq.kv_list("train").get("train")
    tq.kv_batch_put(
        ["new"], "train", TensorDict({"responses": torch.tensor([[7]])}, 1)
    )  # Its index is an old one.
    assert {name: cell[0].tolist() for name, cell in tq.kv_batch_get(["new"], "train").items()} == {
        "responses": [7]
    }
