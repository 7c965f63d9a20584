"""Records Gymnasium environments into tables, and derives a table's fields from their spaces."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from conduit_hpc.integrations.gymnasium.autoreset import Autoreset
from conduit_hpc.integrations.gymnasium.batch_recorder import BatchRecorder
from conduit_hpc.integrations.gymnasium.introspection import get_env_count, get_single_spaces
from conduit_hpc.integrations.gymnasium.row_format import RowFormat
from conduit_hpc.integrations.gymnasium.single_recorder import SingleRecorder
from conduit_hpc.integrations.gymnasium.spaces import declare_space
from conduit_hpc.integrations.gymnasium.wrappers import RecordBatchedEnv, RecordEnv, RecordVectorEnv
from conduit_hpc.table.interface import BaseTable


def make(env: str | Mapping[str, Any]) -> gymnasium.Env:
    """An environment from its id, or from `{id: ..., other arguments}`."""
    return gymnasium.make(env) if isinstance(env, str) else gymnasium.make(**env)


def fields_of(
    env: gymnasium.Env | VectorEnv, for_view: bool, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The fields that `Record` writes, other than `info`.

    `overrides` are the fields that a job file merges in. A space that they remove needs no field type.
    """
    observation_space, action_space = get_single_spaces(env)
    overrides = overrides or {}
    fields = {
        "obs": declare_space(observation_space, "obs", overrides),
        "action": declare_space(action_space, "action", overrides),
        "reward": {"dtype": "float32"},
    }
    if for_view:
        return fields
    return fields | {
        "next_obs": declare_space(observation_space, "next_obs", overrides),
        "terminated": {"dtype": "bool"},
        "truncated": {"dtype": "bool"},
    }


def Record(
    env: gymnasium.Env | VectorEnv,
    table: BaseTable,
    info: Iterable[str] = (),
    autoreset_mode: AutoresetMode | str | None = None,
) -> Any:
    """Wrap a single, vector or batched environment, so that every real step is written to `table`.

    Each key in `info` is stored as the field `info.KEY`, from the info of the step that returned the reward.
    `autoreset_mode` overrides the mode that the environment declares. A table that already has fields
    takes only those.
    """
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(f"Record takes a Gymnasium environment, not {type(env).__name__}")
    if not isinstance(table, BaseTable):
        raise TypeError(f"Record writes to a Table or a plane.table(name), not {type(table).__name__}")
    env_count = get_env_count(env)
    row_format = RowFormat(env, table, info, is_batched=env_count is not None)
    autoreset = Autoreset(env, autoreset_mode, is_batched=env_count is not None)
    if env_count is None:
        single_env = cast(gymnasium.Env, env)
        return RecordEnv(single_env, SingleRecorder(single_env, table, row_format, autoreset))
    recorder = BatchRecorder(env, table, row_format, autoreset, env_count)
    return RecordVectorEnv(env, recorder) if isinstance(env, VectorEnv) else RecordBatchedEnv(env, recorder)
