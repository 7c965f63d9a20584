"""The shape of a job file. It loads without torch, so that a typo is reported at once."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError

MOST_RANKS = 100_000
MOST_ROWS = 2**31 - 1  # as in a table's own check, which comes only once torch is loaded


class JobError(ValueError):
    """A job that cannot run as it is set up. The message is all that its user needs."""


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a whole number")
    return value


def lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _text(value: Any) -> Any:
    return str(value) if type(value) is int or hasattr(value, "__fspath__") else value


def _parse_resume(value: Any) -> bool | str:
    """A string is a path, unless it spells a boolean."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    if isinstance(path := _text(value), str) and path:
        return path
    raise ValueError("Input should be true, false or the path of a checkpoint")


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return _no_bool(value)
    if re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", value):  # Alone, pydantic reads 1,5GB as 1 and 25% as 25.
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(value))
    raise ValueError("Input should be a size, as in 64GiB")


Whole = Annotated[int, BeforeValidator(_no_bool), Field(ge=0)]
Positive = Annotated[Whole, Field(ge=1)]
RowCount = Annotated[Positive, Field(le=MOST_ROWS)]
Bytes = Annotated[int, BeforeValidator(_size), Field(ge=0)]  # a number, or as in 64GiB
Share = Annotated[float, Field(ge=0, lt=1)]
Transfer = Literal["two_sided", "rma", "device_two_sided", "device_rma"]  # the ways between owners
Overlap = Annotated[Literal["auto", True, False], BeforeValidator(lowered)]
Device = Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(lowered)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Actors(Section):
    count: Whole = 1
    run: str | None = None
    device: Device = "cpu"


class Learners(Section):
    count: Positive = 1
    run: str | None = None
    device: Device = "auto"
    independent: bool = False


class Owners(Section):
    count: Positive | None = None
    timeout: Annotated[float, Field(ge=1)] = 60  # seconds without a round, after which a link counts as cut


class Placement(Section):
    rows: Annotated[Literal["auto", "even"], BeforeValidator(lowered)] = "auto"
    path: Annotated[Literal["auto"] | Transfer, BeforeValidator(lowered)] = "auto"
    reserve: Annotated[Share | Bytes, Field(union_mode="left_to_right")] = 0.25  # of a GPU, for the model
    host_memory: Bytes | None = None  # the most that the tables take of a node's


class TableSettings(Section):
    capacity: RowCount
    batch_size: RowCount
    fields: dict[str, Any] | None = None
    env: str | dict[str, Any] | None = None
    sampler: Any = "uniform"
    limiter: Any = None
    view: Any = None
    max_staleness: Whole | None = None
    transform: Any = None
    load: Annotated[str, BeforeValidator(_text), Field(min_length=1)] | None = None
    split: list[tuple[Whole, Whole]] | None = None  # for each owner, the weights of its two tiers
    device: Device = "auto"


class Schedule(Section):
    overlap: Overlap = "auto"
    ingestion: Overlap | None = None  # in place of `overlap`, for one direction
    delivery: Overlap | None = None
    prefetch: Annotated[Whole, Field(le=64)] | None = None
    steps: Annotated[Positive, Field(le=64)] | None = None
    segment: Positive | None = None


class Keyed(Section):
    memory: Bytes | None = None  # the most that it takes of a node's


class Job(Section):
    seed: Annotated[Whole, Field(lt=2**128)] = 0
    output: Annotated[str, BeforeValidator(_text), Field(min_length=1)] = "runs/job"
    actors: Actors = Actors(count=0)
    learners: Learners = Learners()
    owners: Owners = Owners()
    tables: dict[str, TableSettings] = {}
    keyed: dict[str, Annotated[Keyed, BeforeValidator(lambda value: {} if value is None else value)]] = {}
    fabric: Annotated[str, BeforeValidator(_text)] | None = None
    placement: Placement = Placement()
    schedule: Schedule = Schedule()
    resume: Annotated[bool | str, BeforeValidator(_parse_resume)] = False
    trace: bool = False
    tensorboard: bool = False
    params: dict[str, Any] = {}
