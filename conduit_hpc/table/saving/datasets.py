"""Locates the steps in the HDF5 layouts of Minari, D4RL, d3rlpy and robomimic, and derives their fields."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from conduit_hpc.table.saving.columns import Column
from conduit_hpc.table.saving.trajectory import Source, open_field

CACHE_BYTES = 32 << 20  # for a compressed dataset's chunks
MINARI_FILE_NAME = "main_data.hdf5"


def find_file(path: Path) -> Path:
    """Minari's file if `path` is one of its directories, and otherwise `path`."""
    return next(filter(Path.is_file, [path / MINARI_FILE_NAME, path / "data" / MINARI_FILE_NAME]), path)


def open_file(path: Path) -> Any:
    # Lustre and NFS often lack locks. Under the default driver, HDF5 would refuse to go without them in a
    # file that the caller has open too.
    return h5py.File(path, "r", driver="stdio", locking=False, rdcc_nbytes=CACHE_BYTES)


def list_sources(file: Any, path: Path) -> list[Source]:
    if "observations" in file:
        sources = [_locate_flat_steps(file)]
    elif "num_episodes" in file and "columns" in file:
        sources = [_locate_d3rlpy_episode(file, index) for index in range(int(file["num_episodes"][()]))]
    elif isinstance(file.get("data"), h5py.Group):
        sources = [_locate_robomimic_demo(demo) for demo in _list_numbered_groups(file["data"], "demo")]
    else:
        spaces = _MinariSpaces(path.with_name("metadata.json"))
        sources = [_locate_minari_episode(group, spaces) for group in _list_numbered_groups(file, "episode")]
    if not sources:
        raise ValueError(
            "it is an HDF5 file without steps in the layout of d3rlpy, Minari, D4RL or robomimic: "
            f"its top level has {list(itertools.islice(file, 8))}"
        )
    return sources


def derive_fields(sources: Sequence[Source], has_view: bool) -> dict[str, Any]:
    """The declaration of the fields that hold every episode, whose dtypes and text lengths may differ."""
    fields: dict[str, Any] = {}
    for source, name in itertools.product(sources, ("obs", "action", "reward")):
        if declaration := _declare_columns(open_field(source, name, None), fields.get(name)):
            fields[name] = declaration
    if "obs" not in fields:
        raise ValueError("it has no observations: declare the `fields` to load, such as action")
    if reward := fields.get("reward"):
        fields["reward"] = {"shape": [] if reward["shape"] == [1] else reward["shape"], "dtype": "float32"}
    if has_view:
        return fields
    return fields | {
        "next_obs": fields["obs"],
        "terminated": {"dtype": "bool"},
        "truncated": {"dtype": "bool"},
    }


def _declare_columns(columns: Any, previous: Any) -> Any:
    """The declaration of `columns`, widened to hold what the `previous` one does."""
    if isinstance(columns, dict):
        members = {key: _declare_columns(value, (previous or {}).get(key)) for key, value in columns.items()}
        return {key: member for key, member in ((previous or {}) | members).items() if member}
    if not isinstance(columns, Column) or not len(columns):
        return previous
    field = columns.declare_field()
    if previous is None or previous == field:
        return field
    is_text = field["dtype"] == "str"
    has_variable_length = is_text or field.get("ragged", False)
    if (
        previous.keys() != field.keys()
        or is_text != (previous["dtype"] == "str")
        or (not has_variable_length and previous["shape"] != field["shape"])
    ):
        raise ValueError(
            f"{columns.dataset.name} holds {field}, but earlier episodes hold {previous}: "
            "declare `fields` without it, or load each environment's episodes into a table of their own"
        )
    dtype = "str" if is_text else np.result_type(previous["dtype"], field["dtype"]).name
    return field | {"shape": max(previous["shape"], field["shape"]), "dtype": dtype}


def _list_numbered_groups(group: Any, prefix: str) -> Iterator[Any]:
    names = {int(match[1]): name for name in group if (match := re.fullmatch(rf"{prefix}_(\d+)", name))}
    return (group[names[number]] for number in sorted(names))


def _locate_flat_steps(file: Any) -> Source:
    """D4RL and d3rlpy 1.x, whose oldest files end episodes only at `terminals`."""
    return Source(
        group=file,
        obs="observations",
        action="actions",
        reward="rewards",
        terminated="terminals",
        truncated="timeouts",
        episode_ends="episode_terminals",
        next_obs="next_observations",
        info="infos",
        is_one_episode=False,
        lacks_truncations=not any(
            name in file for name in ("timeouts", "episode_terminals", "discrete_action")
        ),
    )


def _locate_d3rlpy_episode(file: Any, index: int) -> Source:
    """d3rlpy 2.x, which appends the episode's index to each name, and then a tuple member's."""
    name = f"observations_{index}"
    member_names = itertools.takewhile(file.__contains__, (f"{name}_{n}" for n in itertools.count()))
    return Source(
        group=file,
        obs={str(position): member_name for position, member_name in enumerate(member_names)} or name,
        action=f"actions_{index}",
        reward=f"rewards_{index}",
        terminated=f"terminated_{index}",
    )


def _locate_robomimic_demo(demo: Any) -> Source:
    """Also robosuite and MimicGen. A demo continues after `dones`, which may mark each successful step."""
    has_obs = bool(len(demo.get("obs", ())))
    return Source(
        group=demo,
        obs="obs" if has_obs else "states",
        action="actions",
        reward="rewards",
        terminated="dones",
        truncated="timeouts",
        next_obs="next_obs" if has_obs else "next_states",
    )


def _locate_minari_episode(episode: Any, spaces: "_MinariSpaces") -> Source:
    return Source(
        group=episode,
        obs="observations",
        action="actions",
        reward="rewards",
        terminated="terminations",
        truncated="truncations",
        info="infos",
        may_hold_images=spaces.may_hold_images,
    )


class _MinariSpaces:
    """The spaces in a Minari data set's `metadata.json`, if it has any."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _spaces(self) -> dict[str, Any]:
        metadata = json.loads(self._path.read_text()) if self._path.is_file() else {}
        keys = {"observations": "observation_space", "actions": "action_space"}
        return {name: json.loads(metadata[key]) for name, key in keys.items() if key in metadata}

    def may_hold_images(self, dataset: Any) -> bool:
        """False for a space of byte vectors, whatever they contain."""
        name, *member_names = dataset.name.split("/")[2:]
        space = self._spaces.get(name, {})
        for member_name in member_names:
            members = space.get("subspaces", {})
            if isinstance(members, list):
                members = {f"_index_{index}": member for index, member in enumerate(members)}
            space = members.get(member_name, {})
        return space.get("shape") != list(dataset.shape[1:])
