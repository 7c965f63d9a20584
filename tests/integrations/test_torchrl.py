import io

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss
from torchrl.trainers import ReplayBufferTrainer, Trainer

from conduit_hpc import Prioritized
from conduit_hpc.integrations.torchrl import ReplayBuffer


def steps(first, *axes):
    number = first + torch.arange(torch.Size(axes).numel()).view(axes)
    inner = {"obs": number[..., None] * torch.ones(3), "done": number[..., None] % 2 == 0}
    return TensorDict({"number": number, "td_error": number + 1.0, "next": TensorDict(inner, axes)}, axes)


@pytest.mark.parametrize("axes", [(), (5,)])
def test_its_batches_hold_the_rows_of_the_stock_buffer(axes, device):
    ours, stock = (
        ReplayBuffer(10, batch_size=400, device=device),
        TensorDictReplayBuffer(storage=LazyTensorStorage(10, device=device), batch_size=400),
    )
    for buffer in (ours, stock):
        buffer.extend(steps(0, 8, *axes))
        buffer.extend(steps(100, 6, *axes).to(device))
        buffer.add(steps(200, 1, *axes)[0])
    got, want = ours.sample(), stock.sample()
    assert (len(ours), ours.write_count, got.batch_size) == (len(stock), stock.write_count, want.batch_size)
    assert got["index"].shape == want["index"].shape
    rows = [{int(row["number"].max()): row.exclude("index") for row in batch} for batch in (got, want)]
    assert rows[0].keys() == rows[1].keys() and all((rows[0][key] == rows[1][key]).all() for key in rows[0])


def test_priorities_come_from_the_td_error_and_outlast_a_save(device):
    buffer = ReplayBuffer(4, sampler=Prioritized(alpha=1, beta=1, eps=0), batch_size=200, device=device)
    buffer.extend(steps(0, 4))
    batch, info = buffer.sample(return_info=True)
    assert torch.allclose(info["priority_weight"], 1 / batch["td_error"])
    buffer.update_tensordict_priority(batch.set("td_error", (batch["number"] == 2).float()))
    torch.save(buffer.state_dict(), saved := io.BytesIO())
    buffer.empty()
    assert len(buffer) == 0
    buffer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert set(next(iter(buffer))["number"].tolist()) == {2} and buffer.write_count == 4


def test_a_trainer_trains_with_it():
    env, network = GymEnv("CartPole-v1"), torch.nn.Linear(4, 2)
    policy, before = QValueActor(network, spec=env.action_spec), network.weight.clone()
    loss, buffer = (
        DQNLoss(policy, delay_value=False),
        ReplayBuffer(1000, sampler=Prioritized(), batch_size=32),
    )
    trainer = Trainer(
        collector=Collector(env, policy, frames_per_batch=50, total_frames=200),
        total_frames=200,
        frame_skip=1,
        optim_steps_per_batch=4,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        progress_bar=False,
    )
    ReplayBufferTrainer(buffer, flatten_tensordicts=True, iterate=True).register(trainer)
    trainer.train()
    assert len(buffer) == 200 and len(set(buffer.sample(500)["priority_weight"].tolist())) > 10
    assert not torch.equal(network.weight, before)


def test_rows_that_the_table_has_cleared_are_not_silently_left_out():
    buffer = ReplayBuffer(10)
    buffer.extend(TensorDict({"number": torch.arange(4)}, [4]))
    buffer.table.clear()
    buffer.extend(TensorDict({"number": torch.arange(4, 6)}, [2]))
    with pytest.raises(IndexError, match="have been removed"):
        buffer.sample(100)
