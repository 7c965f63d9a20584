"""Finds the functions that a job file names."""

import importlib
from collections.abc import Callable
from typing import Any

from conduit_hpc.planning.job import JobError


def function_named(key: str, name: Any, example: str) -> Callable[..., Any]:
    """The function `module:name` or `module.name`, which the job file gives under `key`."""
    if callable(name):
        return name
    module_name, _, path = (
        name.rpartition(":" if ":" in name else ".") if isinstance(name, str) else ("", "", "")
    )
    if not path or not all(part.isidentifier() for part in module_name.split(".")):
        raise JobError(f"{key} must name a function, as in 'my_agent:{example}', not {name!r}")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module exists, and lacks something itself.
        raise JobError(f"{key}: no module '{module_name}' is installed or beside the job file") from None
    for part in path.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise JobError(f"{key}: '{module_name}' has no function '{path}'")
    return found
