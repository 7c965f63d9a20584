"""Episodes whose steps carry their number in every field, and a plain-Python model of the views."""

from dataclasses import dataclass

import numpy as np
import pytest

from conduit_hpc import Sequences

FINAL_OFFSET = 500_000  # The observation after an episode's last step n is this plus n.
MOST_TOKENS = 4


def step_fields(ragged=False):
    tokens = {"shape": [MOST_TOKENS], "dtype": "int32", "ragged": True}
    obs = {"number": {"dtype": "int64"}, "image": {"shape": [3], "dtype": "uint8"}}
    fields = {"obs": obs, "action": {"dtype": "int32"}, "reward": {"dtype": "float32"}}
    return fields | {"obs": obs | {"words": tokens}, "said": tokens} if ragged else fields


def tokens_of(number):
    return [number + index for index in range(number % (MOST_TOKENS + 1))]


def reward_of(number):
    return number % 7 - 2.5


def observations(numbers, ragged=False):
    number = np.array(numbers, np.int64)
    obs = {"number": number, "image": (number[..., None] >> np.array([0, 8, 16])).astype(np.uint8)}
    return obs | {"words": _tokens(number)} if ragged else obs


def steps(numbers, ragged=False):
    """Steps are numbered from 1, so that zeros are padding."""
    number = np.array(numbers, np.int64)
    step = {
        "obs": observations(number, ragged),
        "action": number.astype(np.int32),
        "reward": np.asarray(reward_of(number), np.float32),
    }
    return step | {"said": _tokens(number)} if ragged else step


def _tokens(number):
    return [tokens_of(n) for n in number.tolist()] if number.ndim else tokens_of(int(number))


@dataclass
class Episode:
    steps: list
    ending: str | None = None  # "terminated", "truncated" or "blank", which is terminated with no final_obs

    def obs(self, position):
        if position < len(self.steps):
            return self.steps[max(position, 0)]
        return FINAL_OFFSET + self.steps[-1] if position == len(self.steps) and self.ending != "blank" else 0


class Diary:
    """All that was written, from which it tells what each window must hold."""

    def __init__(self, view):
        self.view, self.places, self._open = view, {}, {}

    def write(self, stream, number, ending=None):
        episode = self._open.setdefault(stream, Episode([]))
        self.places[number] = episode, len(episode.steps)
        episode.steps.append(number)
        if ending:
            self.end(stream, ending)

    def end(self, stream, ending):
        if stream in self._open:
            self._open.pop(stream).ending = ending

    def last_of(self, stream):
        return self._open[stream].steps[-1] if stream in self._open else 0

    def is_complete(self, number, oldest=0):
        """Whether the window from this step can be drawn, if the steps before `oldest` are gone."""
        (episode, start), (behind, ahead, stride) = self.places[number], self.view.reach
        has_future = episode.ending or start + ahead < len(episode.steps)
        return bool(has_future and start % stride == 0 and episode.obs(start - behind) >= oldest)

    def window(self, number):
        (episode, start), view = self.places[number], self.view
        terminated = episode.ending in ("terminated", "blank")
        if isinstance(view, Sequences):
            positions = range(start, start + view.length)
            actions = [episode.steps[at] if at < len(episode.steps) else 0 for at in positions]
            last = [bool(episode.ending) and at == len(episode.steps) - 1 for at in positions]
            return {
                "obs": [episode.obs(at) for at in range(start, start + view.length + 1)],
                "action": actions,
                "reward": [reward_of(action) if action else 0 for action in actions],
                "mask": [action > 0 for action in actions],
                "terminated": [end and terminated for end in last],
                "truncated": [end and not terminated for end in last],
            }
        taken = episode.steps[start : start + view.n_step]
        end = start + len(taken)

        def stack(position):
            frames = [episode.obs(position - back) for back in reversed(range(view.frame_stack))]
            return frames if view.frame_stack > 1 else frames[0]

        is_terminal = terminated and end == len(episode.steps)
        return {
            "obs": stack(start),
            "action": number,
            "reward": pytest.approx(sum(reward_of(n) * view.gamma**i for i, n in enumerate(taken)), abs=1e-5),
            "next_obs": stack(end),
            "discount": pytest.approx(0 if is_terminal else view.gamma ** len(taken)),
        }

    def check(self, batch):
        """The first step of each window, after checking all that the window holds."""
        got = {}
        for name, value in batch.items():
            if name.endswith("obs"):
                numbers = value["number"].numpy(force=True)
                assert np.array_equal(value["image"].cpu(), observations(numbers)["image"])
                if "words" in value:
                    _check_tokens(value["words"], batch.lengths[f"{name}.words"], numbers)
                got[name] = numbers.tolist()
            elif name == "said":
                _check_tokens(value, batch.lengths[name], batch["action"].numpy(force=True))
            else:
                got[name] = value.tolist()
        starts = batch["action"].reshape(len(batch.ids), -1)[:, 0].tolist()
        for row, number in enumerate(starts):
            assert self.is_complete(number), number
            assert {name: values[row] for name, values in got.items()} == self.window(number), number
        return starts


def _check_tokens(tokens, lengths, numbers):
    want = [tokens_of(number) for number in numbers.ravel().tolist()]
    longest = max(map(len, want))
    assert tokens.shape == (*numbers.shape, longest) and lengths.ravel().tolist() == list(map(len, want))
    assert tokens.reshape(len(want), longest).tolist() == [row + [0] * (longest - len(row)) for row in want]


class Playwright:
    """Makes up steps for one writer, and notes them in a diary. Without a writer, it only notes them."""

    def __init__(self, diary, writer, num_envs, numbers, seed, *, ragged=False, mean_length=5):
        self._diary, self._writer, self._num_envs, self._numbers = diary, writer, num_envs, numbers
        self._random, self._ragged, self._chance = np.random.default_rng(seed), ragged, 1 / mean_length
        self._streams = [object() for _ in range(num_envs or 1)]

    def _each(self, values):
        return values if self._num_envs else np.asarray(values)[0]

    def step(self, **options):
        """The numbers of the steps, which have the priority `number % 3 + 1`."""
        random, count = self._random, len(self._streams)
        mask = random.random(count) < (0.7 if random.random() < 0.3 else 1)
        terminated, truncated = random.random((2, count)) < self._chance / 2
        is_blank = not truncated.any() and random.random() < 0.3
        numbers = np.array([next(self._numbers) if active else 499_999 for active in mask])
        if self._writer:
            final_obs = None if is_blank else observations(self._each(FINAL_OFFSET + numbers), self._ragged)
            flags = self._each(terminated), self._each(truncated)
            step, priority = steps(self._each(numbers), self._ragged), self._each(numbers % 3 + 1)
            self._writer.add(step, *flags, final_obs, priority, self._each(mask), **options)
        for env in mask.nonzero()[0]:
            ending = (
                ("blank" if is_blank else "terminated")
                if terminated[env]
                else "truncated" * int(truncated[env])
            )
            self._diary.write(self._streams[env], int(numbers[env]), ending)
        return numbers[mask].tolist()

    def reset(self):
        last = np.array([self._diary.last_of(stream) for stream in self._streams])
        if self._writer:
            self._writer.truncate(observations(self._each(FINAL_OFFSET + last), self._ragged))
        for stream in self._streams:
            self._diary.end(stream, "truncated")
