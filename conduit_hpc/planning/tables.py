"""Turns a job file's settings of a table into the objects that `Table` takes."""

import dataclasses
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from conduit_hpc.planning.imports import function_named
from conduit_hpc.planning.job import JobError, Learners, TableSettings
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.rules import (
    Epochs,
    Fifo,
    MinSize,
    Prioritized,
    SamplesPerInsert,
    Sequences,
    Transitions,
    Uniform,
)
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.spec import TableSpec

SAMPLERS = {"uniform": Uniform, "prioritized": Prioritized, "fifo": Fifo, "epochs": Epochs}
LIMITERS = {"min_size": MinSize, "samples_per_insert": SamplesPerInsert}
VIEWS = {"transitions": Transitions, "sequences": Sequences}


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise JobError(f"{key}: {error}") from None


def _rule(setting: Any, kinds: Mapping[str, Any]) -> Any:
    """A sampler, limiter or view from `name`, from `{kind: name, ...}` or from itself."""
    if isinstance(setting, tuple(kinds.values())):
        return setting
    options = dict(setting) if isinstance(setting, Mapping) else {"kind": setting}
    kind = options.pop("kind", None)
    if (rule := kinds.get(str(kind).lower())) is None:
        raise ValueError(f"the kind must be {' or '.join(kinds)}, not {kind!r}")
    defaults = {field.name: field.default for field in dataclasses.fields(rule)}
    for key in options:
        if key not in defaults:
            raise ValueError(f"unknown key '{key}'; {kind} takes {', '.join(defaults) or 'no other keys'}")
    for key, default in defaults.items():
        if default is dataclasses.MISSING and key not in options:
            raise ValueError(f"{kind} needs the key '{key}'")
    return rule(**options)


def resolve(
    name: str, settings: TableSettings, learners: Learners, owners: int
) -> tuple[TableSpec, Schema, Recipe]:
    key = f"tables.{name}"
    rules: dict[str, Any] = {}
    for part, kinds in [("sampler", SAMPLERS), ("limiter", LIMITERS), ("view", VIEWS)]:
        with _blaming(f"{key}.{part}"):
            setting = getattr(settings, part)
            rules[part] = None if setting is None else _rule(setting, kinds)
    transform = settings.transform and function_named(f"{key}.transform", settings.transform, "normalize")
    with _blaming(key):
        spec = TableSpec(
            settings.capacity,
            **rules,
            batch_size=settings.batch_size,
            max_staleness=settings.max_staleness,
            transform=transform,
        )
        in_step = 1 if learners.independent else learners.count
        spec.check_pace(spec.check_batch_size(None, in_step) * in_step)
        spec.check_window(owners)
        if spec.epochs and learners.independent and learners.count > 1:
            raise ValueError(
                "epochs split each generation among learners in step, so these cannot be independent"
            )
    with _blaming(f"{key}.fields"):
        if settings.fields is None:
            raise ValueError("give the fields, or an env to derive them from")
        schema = Schema.declared(settings.fields)
        return spec, schema, Recipe(schema, spec)


def try_finishing(name: str, recipe: Recipe, batch_size: int, device: str) -> Delivered:
    try:  # A plan may be for another machine than this one.
        return Delivered.of(recipe, batch_size, device if torch.cuda.is_available() else "cpu")
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        has_text = any(column.element.text_type for column in recipe.ragged)
        content = "zeros and empty text" if has_text else "zeros"
        raise JobError(
            f"tables.{name}.transform fails on a batch of {content}: {type(error).__name__}: {error} "
            f"({where.filename}, line {where.lineno})"
        ) from None
