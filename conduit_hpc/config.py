"""Reads a job file and its overrides. Whatever is wrong with them becomes one JobError."""

import difflib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pydantic

from conduit_hpc import yaml_text
from conduit_hpc.planning.job import MOST_RANKS, Job, JobError

if TYPE_CHECKING:
    from conduit_hpc.planning.fabric import FabricMap

Config = str | os.PathLike[str] | Mapping[str, Any]
Model = TypeVar("Model", bound=pydantic.BaseModel)

# `sampler: prioritized` is short for `sampler: {kind: prioritized}`.
_SHORT_FORMS = {"sampler": "kind", "limiter": "kind", "view": "kind", "env": "id"}
_EXPECTED = {  # in place of pydantic's words
    **dict.fromkeys(["model_type", "dict_type"], "should be a mapping of keys to values"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "should be a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "should be a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "should be true or false"),
    "int_parsing_size": "should be below 2**63",
}


def shipped_at(name: str) -> Path:
    """In a checkout, shipped files are beside the package, and in a wheel inside it."""
    package = Path(__file__).parent
    return package / name if (package / name).exists() else package.parent / name


def find(name: str | os.PathLike[str], what: str = "job file", folder: str = "configs") -> Path:
    """A file by its path, or a shipped one by its name."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and (folder == "configs" or not path.is_dir()):
        return path
    shipped = {file.stem: file for file in sorted(shipped_at(folder).glob("*.yaml"))}
    if path.parent in (Path(), Path(folder)) and path.stem.lower() in shipped:
        return shipped[path.stem.lower()]
    raise JobError(f"there is no {what} '{name}'; the shipped ones are {', '.join(shipped)}")


def _read(path: Path, name: object, model: type[Model], what: str) -> Mapping[str, Any]:
    settings = yaml_text.read(path, str(name), model)
    if not isinstance(settings, Mapping):
        keys = ", ".join(list(model.model_fields)[:6])
        raise JobError(f"{name}: a {what} is a mapping, with keys such as {keys}")
    return settings


def _overridden(settings: Any, keys: Sequence[str], value: Any, outer: str = "") -> Any:
    """A copy with the value set: the mapping may be the caller's."""
    if not keys:
        return value
    if isinstance(settings, str) and outer in _SHORT_FORMS:
        settings = {_SHORT_FORMS[outer]: settings}
    if not isinstance(settings, Mapping | None):
        raise TypeError
    settings = dict(settings or {})
    settings[keys[0]] = _overridden(settings.get(keys[0]), keys[1:], value, keys[0])
    return settings


def _with_override(settings: Mapping[str, Any], override: str) -> Mapping[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    keys, source = tuple(key.split(".")), f"the override {override[:100]!r}"
    if not equals or not all(keys):
        raise JobError(f"an override is key.path=value, not {override[:100]!r}")
    if len(keys) > yaml_text.MOST_DEPTH:
        raise JobError(f"{source} is nested over {yaml_text.MOST_DEPTH} deep")
    is_input = keys == ("fabric",) or (len(keys) == 3 and keys[::2] == ("tables", "load"))
    is_resume = keys == ("resume",) and text.lower() not in ("", "~", "null") and text[0] not in "'\""
    is_path = keys == ("output",) or is_resume or (is_input and text != "null")
    value = text if is_path else yaml_text.parse(text, source, Job, keys)
    try:
        return _overridden(settings, keys, value)
    except TypeError:
        raise JobError(f"{source} names a key inside a value that has none") from None


def _explain(root: type[pydantic.BaseModel], fault: Any) -> str:
    # Pydantic's path goes on into the members of a union, whose names mean nothing to the user.
    path = [part for part in fault["loc"] if not str(part).endswith("]") and part != "constrained-float"]
    key = ".".join(f"{part!s:.60}" for part in path)
    if fault["type"] == "extra_forbidden":
        known = list(yaml_text.kind_within(root, *fault["loc"][:-1]).model_fields)
        close = difflib.get_close_matches(f"{fault['loc'][-1]!s:.60}".lower(), known, 1)
        return (
            f"unknown key {key!r} ({f'did you mean {close[0]}?' if close else 'known: ' + ', '.join(known)})"
        )
    if fault["type"] == "missing":
        return f"the key '{key}' is missing"
    expected = _EXPECTED.get(fault["type"], fault["msg"]).removeprefix("Value error, ").removeprefix("Input ")
    if fault["type"] in ("value_error", "too_long", "too_short") and isinstance(fault["input"], dict | list):
        return f"{key}: {expected}"
    return f"{key}: {expected}, not {'empty' if fault['input'] is None else repr(fault['input']):.60}"


def _validated(model: type[Model], settings: Any, prefix: str = "") -> Model:
    try:
        return model.model_validate(settings)
    except pydantic.ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise JobError(prefix + "; ".join(_explain(model, fault) for fault in faults[:5])) from None


def _check(job: Job) -> None:
    if not (job.tables or job.keyed):
        raise JobError("the key 'tables' is missing, or has no table")
    counts = {"actors": job.actors.count, "learners": job.learners.count, "owners": job.owners.count or 1}
    if (ranks := sum(counts.values())) > MOST_RANKS:
        role = max(counts, key=lambda role: counts[role])
        raise JobError(f"{role}.count: a job has at most {MOST_RANKS:,} ranks, not {ranks:,}")
    loads = {f"tables.{name}.load": table.load for name, table in job.tables.items()}
    resume_path = job.resume if isinstance(job.resume, str) else None
    for key, path in {"output": job.output, "fabric": job.fabric, "resume": resume_path, **loads}.items():
        if path and "\0" in path:
            raise JobError(f"{key}: a path cannot have the character NUL")
        if path and os.path.expanduser(path).startswith("~"):
            raise JobError(f"{key}: there is no home folder {path.partition('/')[0]!r}")


def load(config: Config, overrides: Sequence[str] = ()) -> tuple[Job, Path | None]:
    """The job, and its file's folder if it has a file."""
    folder, defaults = None, {}
    if isinstance(config, Mapping):
        settings = config
    else:
        path = find(config)
        settings = _read(path, config, Job, "job file")
        folder, defaults = path.resolve().parent, {"output": f"runs/{path.stem}"}
    for override in overrides:
        settings = _with_override(settings, override)

    # A section left empty, such as `params:`, is as good as absent.
    given = {
        key: value for key, value in settings.items() if value is not None or key not in Job.model_fields
    }
    _check(job := _validated(Job, defaults | given))
    return job, folder


def load_fabric(name: str, folder: Path | None = None) -> "FabricMap":
    """A fabric map by its path, from here or from this folder, or a shipped one by its name."""
    from conduit_hpc.planning.fabric import VERSION, FabricMap

    path = _beside(name, folder)
    path = path if os.path.isfile(path) else find(name, "fabric map", "configs/fabrics")
    settings = dict(_read(path, name, FabricMap, "fabric map"))
    if (version := settings.get("version", VERSION)) not in (VERSION, str(VERSION)):
        raise JobError(
            f"{name}: the map has version {version!r:.20}, and this release reads version {VERSION}"
        )
    return _validated(
        FabricMap, settings | {"version": VERSION} if "version" in settings else settings, f"{name}: "
    )


def load_model(model: type[Model], name: str, what: str, folder: str) -> Model:
    """A settings file by its path, or a shipped one by its name."""
    return _validated(model, _read(find(name, what, folder), name, model, what), f"{name}: ")


def _merged(derived: Mapping[str, Any], given: Mapping[Any, Any], key: str) -> dict[str, Any]:
    """A given field replaces the derived one, or removes it if it is null."""
    merged = dict(derived)
    for name, value in given.items():
        name = str(name)  # as a tuple's members are named
        if value is None and name not in merged:
            raise JobError(f"{key}.{name}: there is no such field to remove, only {', '.join(derived)}")
        is_both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = _merged(merged[name], value, f"{key}.{name}") if is_both else value
    return {name: value for name, value in merged.items() if value is not None}


def _beside(name: str, folder: Path | None) -> Path:
    """A path from here, or else from the job's folder."""
    path = Path(os.path.expanduser(name))
    return folder / path if folder and not os.path.exists(path) and os.path.exists(folder / path) else path


def with_derived_fields(job: Job, folder: Path | None = None) -> Job:
    """Makes each table's `env` once, to look at its spaces, or else looks into what it loads.

    The job's folder becomes importable.
    """
    if folder and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    tables = dict(job.tables)
    for name, table in job.tables.items():
        derived = None
        if table.load is not None:
            table = table.model_copy(update={"load": str(_beside(table.load, folder).resolve())})
        if table.env is not None:
            from conduit_hpc.integrations.gymnasium import fields_of, make

            try:
                with make(table.env) as env:
                    derived = fields_of(env, for_view=table.view is not None, overrides=table.fields)
            except Exception as error:
                raise JobError(f"tables.{name}.env: {error}") from None
        elif table.load is not None and table.fields is None:
            from conduit_hpc.table.saving.loading import fields_in

            try:
                derived = fields_in(table.load, table.view is not None, name)
            except (OSError, ValueError) as error:
                raise JobError(f"tables.{name}.load: {error}") from None
        fields = _merged(derived, table.fields or {}, f"tables.{name}.fields") if derived else table.fields
        tables[name] = table.model_copy(update={"fields": fields})
    resume = str(_beside(job.resume, folder).absolute()) if isinstance(job.resume, str) else job.resume
    return job.model_copy(update={"tables": tables, "resume": resume})


def load_whole(config: Config, overrides: Sequence[str] = ()) -> tuple[Job, Path | None, "FabricMap | None"]:
    """As `load`, with the job's folder importable, all fields derived, and its fabric map if it names one."""
    job, folder = load(config, overrides)
    fabric = load_fabric(job.fabric, folder) if job.fabric else None
    return with_derived_fields(job, folder), folder, fabric
