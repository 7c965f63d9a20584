"""`Record`, on single and vector environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import Autoreset
from interrupts import count_events, interrupt_at

from conduit_hpc import Record, Transitions
from conduit_hpc.integrations.gymnasium import fields_of

either_table = pytest.mark.parametrize("view", [Transitions(gamma=0.5), None], ids=["view", "whole rows"])


class Counting(gymnasium.Env):
    """Counts on from 100 times the episode's number, in a reused buffer. Odd episodes are truncated."""

    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))])
    observation_space = spaces.Dict(
        count=spaces.Box(0, 1e6, (1,)), pair=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)])
    )

    def __init__(self, length, first=0):
        self.length, self.episode, self.count = length, first, np.zeros(1, np.float32)

    def observe(self):
        return {"count": self.count, "pair": (int(self.count[0]) % 2, np.ones(2, np.int8))}

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.count[:] = 100 * self.episode
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        done = self.count[0] % 100 == self.length
        terminated = bool(done and self.episode % 2 == 0)
        return self.observe(), 1, terminated, bool(done and not terminated), {}


class Copying(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs | {"count": obs["count"].copy()}


def transitions(table):
    """Each distinct count, and whether its value is bootstrapped."""
    batch = table.sample(1000)
    counts = batch["obs"]["count"][:, 0]
    assert (batch["next_obs"]["count"][:, 0] == counts + 1).all() and (batch["reward"] == 1).all()
    assert (batch["obs"]["pair"]["0"] == counts % 2).all() and batch["action"]["1"].shape == (1000, 2)
    goes_on = batch["discount"] == 0.5 if table.view else ~batch["terminated"]
    return dict(zip(counts.tolist(), goes_on.tolist(), strict=True))


@either_table
@pytest.mark.parametrize("declared", [False, True], ids=["inferred", "derived"])
def test_a_single_environment_is_recorded_across_ends_and_early_resets(make_table, view, declared):
    table = make_table(50, view=view, fields=fields_of(Counting(2), view is not None) if declared else None)
    env = Record(Counting(2), table)
    with pytest.raises(RuntimeError, match="reset"):
        env.step(env.action_space.sample())
    for steps in (2, 2, 1, 0, 1):
        env.reset()
        for _ in range(steps):
            env.step(env.action_space.sample())
    env.close()
    assert transitions(table) == {100: True, 101: True, 200: True, 201: False, 300: True, 500: True}


@either_table
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize(
    ("mode", "count"),
    [(AutoresetMode.NEXT_STEP, 17), (AutoresetMode.SAME_STEP, 24), (AutoresetMode.DISABLED, 24)],
)
def test_every_autoreset_mode_gives_the_real_transitions(make_table, view, kind, mode, count):
    wrap = Copying if kind is AsyncVectorEnv else gymnasium.Wrapper
    makers = [lambda: wrap(Counting(2)), lambda: wrap(Counting(3, first=100))]
    env = kind(
        makers, autoreset_mode=mode, copy=False, **({"context": "fork"} if kind is AsyncVectorEnv else {})
    )
    table = make_table(50, view=view)
    env = Record(env, table)
    env.reset()
    for _ in range(12):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})
    seen = transitions(table)
    env.close()
    assert len(table) == len(seen) == count
    assert all(goes_on != (n // 100 % 2 == 0 and n % 100 == 1 + (n > 10_000)) for n, goes_on in seen.items())


def test_a_vector_reset_in_mid_episode_truncates_only_what_it_resets(make_table):
    table = make_table(50, view=Transitions(gamma=0.5))
    env = Record(SyncVectorEnv([lambda: Counting(9), lambda: Counting(9, first=100)]), table)
    env.reset()
    env.step(env.action_space.sample())
    env.reset(options={"reset_mask": np.array([True, False])})
    env.step(env.action_space.sample())
    assert transitions(table) == {100: True, 10_100: True}


@either_table
def test_a_step_past_the_end_raises_unless_a_wrapper_resets(make_table, view):
    table = make_table(50, view=view)
    bare, resetting = (
        Record(env, table) for env in (Counting(2), gymnasium.wrappers.Autoreset(Counting(2, 10)))
    )
    for env, steps in (bare, 2), (resetting, 5):
        env.reset()
        for _ in range(steps):
            env.step(env.action_space.sample())
    with pytest.raises(RuntimeError, match="call reset"):
        bare.step(bare.action_space.sample())
    assert transitions(table).keys() == {100, 101, 1100, 1101, 1200, 1201}


def test_a_final_observation_that_a_workers_reset_overwrote_is_rejected(make_table):
    env = AsyncVectorEnv([lambda: Counting(1)], autoreset_mode=AutoresetMode.SAME_STEP, context="fork")
    env = Record(env, table := make_table(8))
    env.reset()
    with pytest.raises(ValueError, match="reuses its observation buffer"):
        env.step(env.action_space.sample())
    env.close()
    assert len(table) == 0


@pytest.mark.host
@either_table
def test_recording_in_a_forked_worker_raises_in_the_parent(make_table, view):
    table = make_table(8, view=view)
    env = AsyncVectorEnv([lambda: Record(Counting(2), table)], context="fork")
    env.reset()
    with pytest.warns(UserWarning, match="ERROR"), pytest.raises(RuntimeError, match="forked child"):
        env.step(env.action_space.sample())
    env.close(terminate=True)


class Describing(gymnasium.Env):
    """Has text in its observations, actions and info. Episodes have two steps."""

    observation_space = spaces.Dict(count=spaces.Discrete(9), mission=spaces.Text(9))
    action_space = spaces.Text(2)

    def observe(self):
        return {"count": self.count, "mission": "é" * self.count, "items": (0,) * self.count}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), {"score": -1.0, "labels": {"name": "reset"}}

    def step(self, action):
        self.count += 1
        info = {"score": self.count / 2, "labels": {"name": action}, "unused": object()}
        return self.observe(), 0.1, False, self.count == 2, info | ({"last": 1} if self.count == 2 else {})


def run_describing(table, mode, **options):
    """Record four or five real steps, with a single environment if `mode` is None."""
    env = SyncVectorEnv([Describing], autoreset_mode=mode) if mode else Autoreset(Describing())
    env = Record(env, table, **options)
    env.reset()
    for _ in range(5):
        env.step(("go",) if mode else "go")
    env.close()
    return table.sample(100)


@either_table
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("is_declared", [False, True], ids=["inferred", "derived"])
def test_text_and_info_are_those_of_the_step(make_table, view, mode, is_declared):
    info_fields = {"score": {"dtype": "float32"}, "labels": {"name": {"dtype": "str"}}}
    fields = fields_of(Describing(), view is not None) | {"info": info_fields} if is_declared else None
    table = make_table(9, view=view, fields=fields)
    batch = run_describing(table, mode, info=() if is_declared else ["score", "labels"])
    counts = batch["obs"]["count"].tolist()
    assert set(counts) == {0, 1} and batch["obs"]["mission"] == ["é" * count for count in counts]
    assert batch["next_obs"]["mission"] == ["é" * (count + 1) for count in counts]
    assert batch["info"]["score"].tolist() == [(count + 1) / 2 for count in counts]
    assert batch["action"] == batch["info"]["labels"]["name"] == ["go"] * 100


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_a_declared_table_takes_only_its_own_fields(make_table, mode):
    fields = {
        "obs": {"count": {"dtype": "int8"}},
        "next_obs": {"mission": {"dtype": "str"}},
        "reward": {"dtype": "float64"},
    }
    with pytest.warns(UserWarning, match=r"no field 'info\.score'"):
        batch = run_describing(make_table(9, fields=fields), mode, info=["score"])
    assert {name: list(batch[name]) for name in ("obs", "next_obs")} == {
        "obs": ["count"],
        "next_obs": ["mission"],
    }
    assert batch["next_obs"]["mission"] == ["é" * (count + 1) for count in batch["obs"]["count"].tolist()]
    assert list(batch) == list(fields) and (batch["reward"] == 0.1).all()
    batch = run_describing(make_table(9, fields={"truncated": {"dtype": "bool"}}), mode)
    assert set(batch["truncated"].tolist()) == {False, True}


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_an_info_key_that_a_step_lacks_is_rejected(make_table, mode):
    with pytest.raises(ValueError, match="info has no 'last' at this step"):
        run_describing(make_table(9), mode, info=["last"])


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"log_prob": {"dtype": "float32"}}, {}, "no value for the table's field 'log_prob'"),
        ({"obs": {"goal": {"dtype": "int8"}}}, {}, "'obs.goal' is not a member"),
        ({"obs": {"dtype": "int8"}}, {}, "'obs' is one array"),
        (None, {"info": [3]}, "info must list the keys"),
        (None, {"autoreset_mode": "sometimes"}, "autoreset_mode must be"),
    ],
)
def test_invalid_arguments_are_rejected(make_table, fields, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Record(Describing(), make_table(9, fields=fields), **options)


def test_a_space_without_a_field_type_must_be_excluded(make_table):
    env = Describing()
    env.observation_space = spaces.Dict(count=spaces.Discrete(9), items=spaces.Sequence(spaces.Discrete(2)))
    for call in (lambda: Record(env, make_table(8)), lambda: fields_of(env, for_view=True)):
        with pytest.raises(TypeError, match=r"obs\.items has the space Sequence.*`fields` without it"):
            call()
    fields = fields_of(env, for_view=True, overrides={"obs": {"items": None}})
    del fields["obs"]["items"]
    env = Record(env, table := make_table(8, fields=fields, view=Transitions()))
    env.reset()
    env.step("go")
    env.close()
    assert table.sample(1)["next_obs"]["count"].tolist() == [1]


class ResettingInStep(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            final = {"final_observation": obs, "final_info": info}
            obs, info = self.env.reset()
            info |= final
        return obs, reward, terminated, truncated, info


@either_table
def test_a_single_environment_that_resets_within_a_step_is_recorded(make_table, view):
    env = Record(ResettingInStep(Describing()), table := make_table(9, view=view), info=["score"])
    env.reset()
    for _ in range(4):
        env.step("go")
    batch = table.sample(100)
    assert len(table) == 4 and (batch["next_obs"]["count"] == batch["obs"]["count"] + 1).all()
    assert (batch["info"]["score"] == batch["next_obs"]["count"] / 2).all()


def test_recording_continues_after_an_invalid_observation(make_table):
    base_env = Counting(50)
    env = Record(base_env, table := make_table(50, view=Transitions(gamma=0.5)))
    env.reset()
    env.step(env.action_space.sample())
    base_env.count = np.full(2, 101, np.float32)
    env.step(env.action_space.sample())
    base_env.count = np.full(1, 102, np.float32)
    with pytest.raises(ValueError, match=r"'obs\.count' has shape"):
        env.step(env.action_space.sample())
    env.step(env.action_space.sample())
    env.close()
    assert transitions(table).keys() == {100, 103}


@either_table
@pytest.mark.parametrize("resets_itself", [False, True])
def test_no_interrupt_leads_to_a_wrong_transition(make_table, view, resets_itself):
    table = make_table(20_000, view=view)
    env = Record(Autoreset(Counting(3)) if resets_itself else Counting(3), table)
    action = env.action_space.sample()

    def run_steps(step_count):
        for _ in range(step_count):
            try:
                env.step(action)
            except RuntimeError as error:
                assert "call reset()" in str(error)
                env.reset()

    def run_episodes():
        run_steps(5)
        env.reset()

    env.reset()
    run_episodes()
    for event_index in range(0, count_events(run_episodes), 3):
        with interrupt_at(event_index):
            run_episodes()
        run_steps(2)
        env.reset()
    batch = table.sample(5 * len(table))
    assert len(table) > 100 and (batch["next_obs"]["count"] == batch["obs"]["count"] + 1).all()
