"""`Record` on batched environments, compared with the transitions that the environment has logged."""

import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.vector import DictInfoToList, TransformReward
from interrupts import count_events, interrupt_at
from table import batched_envs as envs

from conduit_hpc import Record, Transitions
from conduit_hpc.integrations.gymnasium import fields_of

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
_action_numbers = itertools.count()


@pytest.fixture(params=[Transitions(gamma=0.5), None], ids=["view", "rows"])
def table(request, make_table):
    return make_table(20_000, view=request.param)


def build_actions(count):
    return np.array([next(_action_numbers) % 1000 for _ in range(count)])


def run_steps(env, step_count):
    for _ in range(step_count):
        env.step(build_actions(getattr(env.unwrapped, "batch_size", env.num_envs)))


def read_transitions(table):
    batch = table.sample(20 * len(table))
    obs, next_obs = batch["obs"][:, 0], batch["next_obs"][:, 0]
    assert (batch["reward"] == obs).all()
    assert "info" not in batch or (batch["info"]["number"] == next_obs).all()
    terminated = batch["discount"] == 0 if table.view else batch["terminated"]
    columns = obs, batch["action"], next_obs, terminated
    return set(zip(*(column.tolist() for column in columns), strict=True))


def assert_all_recorded(env, table):
    env.close()
    expected = env.unwrapped.simulation.transitions
    assert len(table) == len(expected) > 0 and read_transitions(table) == set(expected)


@pytest.mark.parametrize("mode", [None, SAME_STEP], ids=["undeclared", "declared"])
@pytest.mark.parametrize("env_type", [envs.SameStepVectorEnv, envs.SameStepTorchEnv])
@pytest.mark.parametrize(
    "build_info",
    [envs.build_isaac_lab_info, envs.build_maniskill_info, envs.build_gym_info, envs.build_supersuit_info],
)
def test_final_observations_and_info_are_found_in_every_layout(table, build_info, env_type, mode):
    env = Record(env_type(build_info, mode=mode), table, info=["number"])
    env.reset()
    run_steps(env, 13)
    assert_all_recorded(env, table)


def test_a_vector_without_single_spaces_is_recorded(table):
    env = envs.SameStepVectorEnv(envs.build_supersuit_info)
    env.observation_space = vars(env).pop("single_observation_space")
    env.action_space = vars(env).pop("single_action_space")
    env = Record(env, table)
    env.reset()
    run_steps(env, 5)
    assert_all_recorded(env, table)


@pytest.mark.parametrize("env_count", [1, 3])
def test_a_batched_env_has_the_fields_of_one_environment(make_table, env_count):
    env = gymnasium.Wrapper(envs.SameStepTorchEnv(envs.build_isaac_lab_info, env_count=env_count))
    table = make_table(50, fields=fields_of(env, for_view=False))
    env = Record(env, table)
    env.reset()
    run_steps(env, 5)
    assert_all_recorded(env, table)


@pytest.mark.parametrize("mode", [NEXT_STEP, DISABLED])
def test_a_false_mode_is_rejected_until_the_argument_corrects_it(table, mode):
    base_env = envs.SameStepVectorEnv(envs.build_maniskill_info, mode=mode)
    for options in {}, {"autoreset_mode": mode}:
        env = Record(base_env, table, **options)
        env.reset()
        for step_count in 2, 1:  # The error persists.
            with pytest.raises(ValueError, match=r"'final_observation'.*real autoreset_mode"):
                run_steps(env, step_count)
        env.close()
    assert read_transitions(table) <= set(base_env.simulation.transitions)
    table.clear()
    base_env.simulation.transitions.clear()
    env = Record(base_env, table, autoreset_mode="same_step")
    env.reset()
    run_steps(env, 5)
    assert_all_recorded(env, table)


@pytest.mark.parametrize(
    ("mode", "message"),
    [(None, "declares no metadata"), (SAME_STEP, "compute_final_obs=True"), (NEXT_STEP, "is not a reset")],
)
def test_a_reset_without_a_final_observation_is_rejected(table, mode, message):
    env = Record(envs.SameStepTorchEnv(envs.build_info_without_final_obs, mode=mode), table)
    env.reset()
    with pytest.raises(ValueError, match=f"{message}.*autoreset_mode"):
        run_steps(env, 3)


def test_metadata_that_all_vectors_share_declares_no_mode(table, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", NEXT_STEP)  # as ale-py does
    env = envs.SameStepVectorEnv(envs.build_maniskill_info)
    del env.metadata
    env = Record(env, table)
    env.reset()
    run_steps(env, 5)
    assert_all_recorded(env, table)


def test_a_wrapper_that_skips_final_observations_is_rejected(table):
    env = envs.SameStepTorchEnv(envs.build_isaac_lab_info, mode=SAME_STEP)
    with pytest.raises(TypeError, match="apply Record inside"):
        Record(TransformObservation(env, lambda obs: obs / 2, None), table)


def test_a_reward_wrapper_may_change_the_reward_of_a_reset(make_table):
    env = Record(TransformReward(envs.AtariPool(4), lambda reward: reward - 1), table := make_table(99))
    env.reset()
    run_steps(env, 9)
    assert len(table) == len(env.unwrapped.simulation.transitions)


@pytest.mark.parametrize("uses_options", [False, True], ids=["env_ids", "env_idx"])
@pytest.mark.parametrize("env_count", [1, 3])
def test_partial_resets_end_only_their_own_episodes(table, uses_options, env_count):
    env = Record(envs.NonResettingTorchEnv(env_count), table, autoreset_mode="Disabled")
    env.reset()
    for step_index in range(12):
        _, _, terminated, truncated, _ = env.step(torch.from_numpy(build_actions(env_count)).squeeze())
        has_ended = terminated | truncated
        if has_ended.any():
            with pytest.raises(RuntimeError, match=r"had ended before this step.*call reset"):
                run_steps(env, 1)
        has_ended[-1] |= step_index == 4
        indices = has_ended.nonzero()[:, 0]
        env.reset(**{"options": {"env_idx": indices}} if uses_options else {"env_ids": indices})
    assert_all_recorded(env, table)


def test_a_reset_mask_that_the_environment_ignores_leads_to_no_wrong_transition(table):
    env = Record(envs.SameStepVectorEnv(envs.build_gym_info), table)
    env.reset()
    for _ in range(3):
        run_steps(env, 5)
        env.reset(options={"reset_mask": np.array([True, False, False])})
    assert_all_recorded(env, table)


@pytest.mark.parametrize("batch_size", [1, 3, 4])
@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
@pytest.mark.parametrize("has_lives", [False, True])
def test_results_are_paired_by_env_id_and_lost_lives_are_no_resets(table, batch_size, mode, has_lives):
    env = envs.AtariPool(batch_size, mode, has_lives)
    env = Record(env, table, info=["number"] if mode is NEXT_STEP else [])
    env.reset()
    run_steps(env, 60 // batch_size)
    assert_all_recorded(env, table)


def test_env_id_is_found_in_a_list_of_dicts(table):
    env = Record(DictInfoToList(envs.AtariPool(4, has_lives=True)), table, info=["number"])
    env.reset()
    run_steps(env, 15)
    assert_all_recorded(env, table)


def test_info_that_a_reset_has_replaced_is_rejected(table):
    env = Record(envs.AtariPool(4, SAME_STEP), table, info=["frame_number"])
    env.reset()
    with pytest.raises(ValueError, match="autoreset_mode='NextStep'"):
        run_steps(env, 1)


def test_send_and_recv_pair_actions_with_their_env_id(table):
    env = Record(envs.EnvPool(2), table)
    env.async_reset()
    for _ in range(30):
        env.send(build_actions(2), env.recv()[-1]["env_id"][::-1])
    with pytest.raises(RuntimeError, match="results have not been received"):
        env.reset()
    assert_all_recorded(env, table)


def test_envpool_sends_actions_in_order_by_default(table):
    env = Record(envs.EnvPool(4), table)
    for _ in range(2):
        env.reset()
        run_steps(env, 7)
    assert_all_recorded(env, table)


def test_a_rejected_action_loses_nothing(table):
    env = Record(envs.AtariPool(2), table)
    env.reset()
    for _ in range(10):
        with pytest.raises(ValueError, match="not a row for each of 2 environments"):
            env.step(build_actions(4))
        run_steps(env, 1)
    assert_all_recorded(env, table)


def test_a_pool_that_was_interrupted_between_send_and_recv_is_rejected(table, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    env = Record(envs.AtariPool(4), table)
    env.reset()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(env.unwrapped, "recv", interrupt)
        run_steps(env, 1)
    for call in env.reset, lambda: run_steps(env, 1):
        with pytest.raises(RuntimeError, match="create a new environment"):
            call()


@pytest.mark.parametrize("method", ["step", "reset"])
def test_an_exception_after_the_environment_advanced_leads_to_no_wrong_transition(table, method):
    class Failing(gymnasium.vector.VectorWrapper):
        def call_and_fail(self, *arguments, **options):
            getattr(self.env, method)(*arguments, **options)
            raise ValueError("simulated failure")

    env = Record(failing_env := Failing(envs.AtariPool(4, has_lives=True)), table)
    env.reset()
    for step_count in range(8):
        run_steps(env, step_count)
        setattr(failing_env, method, failing_env.call_and_fail)
        with pytest.raises(ValueError, match="simulated failure"):
            env.reset() if method == "reset" else run_steps(env, 1)
        delattr(failing_env, method)
    assert len(table) > 50 and len(recorded := read_transitions(table)) == len(table)
    assert recorded <= set(env.unwrapped.simulation.transitions)


@pytest.mark.parametrize(
    "make_env",
    [lambda: envs.SameStepVectorEnv(envs.build_gym_info, mode=SAME_STEP), lambda: envs.AtariPool(3)],
    ids=["same step", "asynchronous"],
)
def test_no_interrupt_leads_to_a_wrong_transition_or_an_open_episode(table, make_env):
    def start_recording():
        env = Record(base_env, table, info=["number"])
        env.reset()
        return env

    base_env = make_env()
    env = start_recording()
    run_steps(env, 3)
    for event_index in range(0, count_events(partial(run_steps, env, 2)), 5):
        with interrupt_at(event_index):
            run_steps(env, 2)
        try:
            run_steps(env, 3)
        except RuntimeError as error:
            assert "create a new environment" in str(error)
            env.close()
            env = start_recording()
    env.close()
    assert len(table) > 300 and len(recorded := read_transitions(table)) == len(table)
    assert recorded <= set(base_env.simulation.transitions)


def test_one_environments_integer_info_does_not_truncate_anothers_float(make_table):
    table = make_table(1000)
    env = Record(gymnasium.make_vec("FrozenLake-v1", 2), table, info=["prob"])  # A reset reports the int 1.
    env.reset(seed=0)
    for _ in range(100):
        env.step([1, 2])
    assert np.allclose(next(table.scan(1000))["info"]["prob"].cpu(), 1 / 3)
