"""What the agents do alike: settings, a data-parallel optimizer step, checkpoints, scores, and exploring."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, TypeVar, cast

import pydantic
import torch
from gymnasium import spaces
from torch import distributed, nn

import conduit_hpc as conduit

Params = TypeVar("Params")


def read_params(kind: type[Params], plane: conduit.Plane) -> Params:
    """The job's `params` as this dataclass, with every value checked against its type."""
    known = [field.name for field in dataclasses.fields(cast(Any, kind))]
    if unknown := [name for name in plane.params if name not in known]:
        raise ValueError(f"params.{unknown[0]} is unknown: this agent takes {', '.join(known)}")
    try:
        return pydantic.TypeAdapter(kind).validate_python(plane.params)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"params.{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}") from None


def check_actions(space: spaces.Space, *, discrete: bool = False, continuous: bool = False) -> None:
    if discrete and isinstance(space, spaces.Discrete) and space.start == 0:
        return
    if continuous and isinstance(space, spaces.Box) and len(space.shape) == 1:
        return
    kinds = ["a Discrete space that starts at 0"] * discrete + ["a Box with one axis"] * continuous
    raise TypeError(f"this agent takes actions from {' or '.join(kinds)}, not {space}")


class Optimizer:
    """Adam, with gradients averaged over the learners.

    The parameters become views of one vector, so that reducing, clipping and stepping are one operation each.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], lr: float, max_norm: float = 0, eps: float = 1e-8
    ) -> None:
        self._parameters, self._max_norm = list(parameters), max_norm
        self.vector = flatten(self._parameters)
        if distributed.is_initialized():
            distributed.broadcast(self.vector, 0)
        torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which a CPU is slow at.
        self._adam = torch.optim.Adam([self.vector], lr, eps=eps, fused=True)
        self.options = self._adam.param_groups[0]

    def step(self, loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        self.vector.grad = gradient = torch.cat([gradient.reshape(-1) for gradient in gradients])
        if distributed.is_initialized():
            distributed.all_reduce(gradient)
            gradient /= distributed.get_world_size()
        if self._max_norm:
            gradient *= (self._max_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        self._adam.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parameters": self.vector, "moments": self._adam.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Its options stay those of the job file."""
        self.vector.copy_(state["parameters"])
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["moments"]})
        self.options = self._adam.param_groups[0]


class Checkpoints:
    """Restores a learner's optimizers and vectors, and saves them now and then, and at a signal."""

    def __init__(self, plane: conduit.Plane, seconds: float, **parts: Optimizer | torch.Tensor) -> None:
        self._plane, self._seconds, self._parts, self._saved = plane, seconds, parts, time.monotonic()
        for name, part in parts.items() if plane.restored else ():
            (part.load_state_dict if isinstance(part, Optimizer) else part.copy_)(plane.restored[name])

    def now_and_then(self, **counts: int) -> None:
        """All learners call it at the same step, and the first one's clock decides."""
        is_due = torch.tensor(time.monotonic() - self._saved > self._seconds)
        if distributed.is_initialized():
            distributed.broadcast(is_due, 0)
        if is_due:
            self._save(counts)

    def if_interrupted(self, **counts: int) -> None:
        if self._plane.interrupted:
            self._save(counts)

    def _save(self, counts: dict[str, int]) -> None:
        parts = {
            name: part.state_dict() if isinstance(part, Optimizer) else part
            for name, part in self._parts.items()
        }
        self._plane.checkpoint(parts | counts)
        self._saved = time.monotonic()


def count_so_far(plane: conduit.Plane, name: str) -> int:
    return plane.restored[name] if plane.restored else 0


def flatten(parameters: Iterable[nn.Parameter]) -> torch.Tensor:
    """Moves the parameters into one vector, and returns it."""
    parameters = list(parameters)
    vector = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(vector, parameters)
    return vector


def check_paced(replay: Any) -> None:
    if not isinstance(replay.view, conduit.Transitions) or not isinstance(
        replay.limiter, conduit.SamplesPerInsert
    ):
        raise ValueError(
            "this agent's table needs the view `transitions` and the limiter `samples_per_insert`"
        )


class Scores:
    """Logs an actor's episodes. Steps are counted as if all actors were as fast as this one."""

    def __init__(self, plane: conduit.Plane) -> None:
        self._plane, self._recent = plane, deque[float](maxlen=20)
        plane.log(steps=count_so_far(plane, "steps"))

    def add(self, episode_return: float, steps: int) -> float:
        """The mean of the last 20 returns, once there are as many."""
        self._recent.append(episode_return)
        self._plane.log(steps=steps, episode_return=episode_return, mean_return=fmean(self._recent))
        return fmean(self._recent) if len(self._recent) == self._recent.maxlen else float("-inf")


def explore(
    plane: conduit.Plane, env: Any, policy: nn.Module, settings: Any, act: Callable[[Any, int], Any]
) -> None:
    """An off-policy actor's loop. `act` takes an observation and the steps so far, over all actors."""
    obs, _ = env.reset(seed=plane.seed)
    plane.pull_weights(policy, min_version=1)
    scores = Scores(plane)
    for step in range(count_so_far(plane, "steps") // plane.size + 1, settings.steps // plane.size + 1):
        if step % settings.pull_every == 0:
            plane.pull_weights(policy)
        obs, _, terminated, truncated, info = env.step(act(obs, step * plane.size))
        if terminated or truncated:
            if scores.add(info["episode"]["r"], step * plane.size) >= settings.target_return:
                break
            obs, _ = env.reset()
        if not plane.running:
            break
    env.close()
