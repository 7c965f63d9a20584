"""A table's settings as JSON, and which of them may differ when it is restored."""

import sys
from dataclasses import asdict
from typing import Any, get_args

from conduit_hpc.memory.base import Floats
from conduit_hpc.table.rules import Limiter, Prioritized, Sampler, View
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.spec import TableSpec

_RULES = {rule.__name__: rule for kind in (Sampler, Limiter, View) for rule in get_args(kind)}
_NUMBERS = ("capacity", "batch_size", "max_staleness")
_PARTS = ("sampler", "limiter", "view")
_MAX_MASS_ERROR = 1e-6  # relative, after a change of `alpha` or `eps`
_MIN_PRIORITY = 1e-6  # the smallest for which that bound must hold


def describe(spec: TableSpec, schema: Schema | None) -> dict[str, Any]:
    settings = {name: getattr(spec, name) for name in _NUMBERS}
    for part in _PARTS:
        rule = getattr(spec, part)
        settings[part] = rule and {"kind": type(rule).__name__, **asdict(rule)}
    return settings | {"fields": schema and schema.declaration(), "transform": spec.transform is not None}


def arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of `Table`, less the transform."""
    given = {name: settings[name] for name in (*_NUMBERS, *_PARTS, "fields")}
    for part in filter(given.get, _PARTS):
        options = dict(given[part])
        try:
            given[part] = _RULES[options.pop("kind")](**options)
        except (KeyError, TypeError):
            raise ValueError(f"its {part} is none that this release has: {settings[part]!s:.200}") from None
    return given


def check_alike(settings: dict[str, Any], spec: TableSpec, schema: Schema) -> None:
    """Refuses changes under which the saved rows would mean something else."""
    given = arguments(settings)
    fields = given.pop("fields")
    saved, was = TableSpec(**given), Schema.declared(fields) if fields else schema
    if repr(was.fields) != repr(schema.fields):
        raise ValueError(f"its fields were {list(was.fields)}, and are now {list(schema.fields)}")
    if (type(saved.view), saved.view and saved.view.reach) != (
        type(spec.view),
        spec.view and spec.view.reach,
    ):
        raise ValueError(f"its view was {saved.view}, and is now {spec.view}")
    if isinstance(saved.sampler, Prioritized) and isinstance(spec.sampler, Prioritized):
        _check_priorities_recoverable(saved.sampler, spec.sampler)


def convert_masses(masses: Floats, max_priority: float, saved: Sampler, sampler: Prioritized) -> None:
    """Converts `masses` in place from the `saved` sampler's to those of `sampler`, after `check_alike`.

    `max_priority` is the highest that the saved table has had, which new rows get by default.
    """
    if max_priority > sampler.max_priority:
        raise ValueError(
            f"it has had the priority {max_priority:.3g}, and {sampler} takes at most "
            f"{sampler.max_priority:.3g}"
        )
    if not isinstance(saved, Prioritized) or not sampler.alpha:
        masses[:] = (1 + sampler.eps) ** sampler.alpha
    elif (saved.alpha, saved.eps) != (sampler.alpha, sampler.eps):
        priorities = (masses ** (1 / saved.alpha) - saved.eps).clip(0)
        # Rounding must not make a zero positive: with `eps=0`, that row would scale every importance weight.
        priorities[masses <= saved.eps**saved.alpha * (1 + 4 * sys.float_info.epsilon)] = 0
        masses[:] = (priorities + sampler.eps) ** sampler.alpha


def _check_priorities_recoverable(saved: Prioritized, sampler: Prioritized) -> None:
    """A file has only the masses, `(priority + eps) ** alpha`, which some settings make uninvertible."""
    if not sampler.alpha or (saved.alpha, saved.eps) == (sampler.alpha, sampler.eps):
        return
    has_underflow = saved.eps > 0 and saved.eps**saved.alpha < sys.float_info.min
    cancellation = max(saved.eps / max(sampler.eps, _MIN_PRIORITY), 1)
    if (
        not saved.alpha
        or has_underflow
        or sys.float_info.epsilon * cancellation * sampler.alpha / saved.alpha > _MAX_MASS_ERROR
    ):
        raise ValueError(
            f"it was saved with alpha={saved.alpha:g} and eps={saved.eps:g}, whose masses do not preserve "
            f"the priorities that alpha={sampler.alpha:g} and eps={sampler.eps:g} need: keep the saved "
            "values, or use an earlier checkpoint"
        )
