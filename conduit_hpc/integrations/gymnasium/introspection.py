"""Finds out how an environment is built: its wrappers, whether it is batched, and its spaces."""

from numbers import Integral
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from conduit_hpc.integrations.gymnasium.spaces import get_members


def list_layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the base environment."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def find_attribute(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None. Wrappers do not forward attributes."""
    values = (getattr(layer, name, None) for layer in list_layers(env))
    return next((value for value in values if value is not None), None)


def get_env_count(env: gymnasium.Env | VectorEnv) -> int | None:
    """The number of environments in a batch, or None if values have no batch axis.

    Isaac Lab and ManiSkill subclass `gymnasium.Env` but are batched, with `num_envs=1` too.
    """
    if isinstance(env, VectorEnv):
        return int(env.num_envs)
    env_count = find_attribute(env, "num_envs")
    if not isinstance(env_count, Integral):
        return None
    single_space = find_attribute(env, "single_observation_space")
    has_batch_axis = _has_leading_axis(env.observation_space, int(env_count))
    if env_count == 1:  # A wrapper may have removed the batch axis.
        is_batched = has_batch_axis and single_space is not None and single_space != env.observation_space
    else:
        is_batched = has_batch_axis or single_space is not None or find_attribute(env, "is_vector_env")
    return int(env_count) if is_batched else None


def get_single_spaces(env: gymnasium.Env | VectorEnv) -> tuple[gymnasium.Space, gymnasium.Space]:
    """One environment's observation and action spaces. SuperSuit has them under the plain names."""
    if get_env_count(env) is None:
        return env.observation_space, env.action_space
    observation_space = find_attribute(env, "single_observation_space")
    action_space = find_attribute(env, "single_action_space")
    return (
        env.observation_space if observation_space is None else observation_space,
        env.action_space if action_space is None else action_space,
    )


def _has_leading_axis(space: gymnasium.Space, length: int) -> bool:
    if members := get_members(space):
        return all(_has_leading_axis(member, length) for member in members.values())
    return tuple(space.shape or ())[:1] == (length,)
