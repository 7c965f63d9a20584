"""Small data sets in other projects' layouts, all of the same episodes."""

import io

import h5py
import numpy as np
from PIL import Image
from table.episodes import FINAL_OFFSET, Diary, observations, steps

EPISODES = [(3, "terminated"), (1, "truncated"), (40, "truncated"), (1, "terminated")] + [
    (2, "terminated"),
    (6, "truncated"),
] * 4


def episodes():
    """Each one's step numbers, and its ending."""
    first = 1
    for length, ending in EPISODES:
        yield np.arange(first, first + length), ending
        first += length


def _write(group, **members):
    for name, value in members.items():
        _write(group.create_group(name), **value) if isinstance(value, dict) else group.create_dataset(
            name, data=value
        )


def _columns(numbers, ending):
    last = numbers == numbers[-1]
    following = np.where(last, FINAL_OFFSET + numbers, numbers + 1)
    return following, last & (ending == "terminated"), last & (ending == "truncated")


def minari(path):
    (path / "data").mkdir(parents=True)
    with h5py.File(path / "data" / "main_data.hdf5", "w") as file:
        for index, (numbers, ending) in enumerate(episodes()):
            (following, terminated, truncated), its = _columns(numbers, ending), steps(numbers)
            seen = observations(np.append(numbers, following[-1]))
            group = file.create_group(f"episode_{index}")
            _write(group, observations=seen, actions=its["action"], rewards=its["reward"].astype(float))
            _write(group, terminations=terminated, truncations=truncated, infos={})


def d4rl(path, successors=True):
    numbers = np.concatenate([its for its, _ in episodes()])
    following, terminated, truncated = map(
        np.concatenate, zip(*(_columns(*its) for its in episodes()), strict=True)
    )
    with h5py.File(path, "w") as file:
        _write(file, observations=observations(numbers), actions=steps(numbers)["action"], timeouts=truncated)
        _write(
            file, rewards=steps(numbers)["reward"][:, None], terminals=terminated[:, None].astype(np.float32)
        )
        _write(file, **{"next_observations": observations(following)} if successors else {})


def robomimic(path):
    with h5py.File(path, "w") as file:
        for index, (numbers, ending) in enumerate(episodes()):
            (following, terminated, _), its = _columns(numbers, ending), steps(numbers)
            group = file.create_group(f"data/demo_{index}")
            _write(group, obs=its["obs"], next_obs=observations(following), states=numbers)
            _write(group, actions=its["action"], rewards=its["reward"], dones=terminated.astype(int))


def d3rlpy_2(path):
    """Its observations are tuples, and it stores no final ones."""
    with h5py.File(path, "w") as file:
        _write(file, columns=["observations", "actions", "rewards", "terminated"], version="2.1")
        _write(file, num_episodes=len(EPISODES))
        for index, (numbers, ending) in enumerate(episodes()):
            file[f"observations_{index}_0"] = numbers
            file[f"observations_{index}_1"] = np.ones((len(numbers), 2))
            file[f"actions_{index}"] = file[f"rewards_{index}"] = numbers[:, None]
            file[f"terminated_{index}"] = ending == "terminated"


def write_file(path, **members):
    with h5py.File(path, "w") as file:
        _write(file, **members)
    return path


def minari_with_pictures(path):
    """One episode, whose observations are tuples of a grey level and a picture of it."""
    with h5py.File(path, "w") as file:
        _write(
            file,
            episode_0={"observations": {"_index_0": [0, 100, 200]}, "actions": [1, 2], "rewards": [0.0, 1.0]},
        )
        pictures = file.create_dataset("episode_0/observations/_index_1", (3,), h5py.vlen_dtype(np.uint8))
        for index in range(3):
            Image.fromarray(np.full((32, 32, 3), 100 * index, np.uint8)).save(encoded := io.BytesIO(), "JPEG")
            pictures[index] = np.frombuffer(encoded.getvalue(), np.uint8)


def diary_of(view):
    diary = Diary(view)
    for numbers, ending in episodes():
        for number in numbers.tolist():
            diary.write(0, number, ending if number == numbers[-1] else None)
    return diary
