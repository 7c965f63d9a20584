"""The Gymnasium wrappers that `Record` returns. Each passes its calls through a recorder."""

from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from conduit_hpc.integrations.gymnasium.batch_recorder import BatchRecorder
from conduit_hpc.integrations.gymnasium.single_recorder import SingleRecorder

_PARTIAL_RESET_OPTIONS = ("reset_mask", "env_idx")  # of Gymnasium and ManiSkill
_PARTIAL_RESET_ARGUMENTS = ("env_id", "env_ids")  # of EnvPool and Isaac Lab


class _RecordingMixin:
    env: Any
    _recorder: Any

    def close(self, **arguments: Any) -> None:
        try:
            self._recorder.truncate_episodes()
        finally:
            self.env.close(**arguments)


class RecordEnv(_RecordingMixin, gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, recorder: SingleRecorder) -> None:
        super().__init__(env)
        self._recorder = recorder

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._recorder.reset_env(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._recorder.step_env(action)


class _BatchMixin(_RecordingMixin):
    """`env_id`, `async_reset`, `send` and `recv` are those of EnvPool and ale-py."""

    def __init__(self, env: gymnasium.Env | VectorEnv, recorder: BatchRecorder) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._recorder = recorder
        self.single_observation_space = recorder.row_format.observation_space
        self.single_action_space = recorder.row_format.action_space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None, **arguments: Any) -> Any:
        selections = [*map((options or {}).get, _PARTIAL_RESET_OPTIONS)]
        selections += map(arguments.get, _PARTIAL_RESET_ARGUMENTS)
        selection = next((selection for selection in selections if selection is not None), None)
        call = partial(self.env.reset, seed=seed, options=options, **arguments)
        return self._recorder.reset_envs(call, selection)

    def step(self, actions: Any, env_id: Any = None) -> Any:
        return self._recorder.step_envs(_bind_actions(self.env.step, actions, env_id), actions, env_id)

    def async_reset(self) -> None:
        self._recorder.reset_envs(self.env.async_reset, None, has_result=False)

    def send(self, actions: Any, env_id: Any = None) -> None:
        self._recorder.send_actions(_bind_actions(self.env.send, actions, env_id), actions, env_id)

    def recv(self) -> Any:
        return self._recorder.receive_result(self.env.recv)


class RecordVectorEnv(_BatchMixin, VectorWrapper):
    pass


class RecordBatchedEnv(_BatchMixin, gymnasium.Wrapper):
    """For a `gymnasium.Env` whose values have a batch axis."""

    @property
    def num_envs(self) -> int:
        return self._recorder.env_count


def _bind_actions(method: Any, actions: Any, env_id: Any) -> Any:
    return partial(method, actions) if env_id is None else partial(method, actions, env_id)
