"""What a manifest or a file's header may declare. A checksum shows only that it is as it was written."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, model_validator

MOST_JSON_BYTES = 256 << 20

Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(ge=1, lt=2**63)]
Pair = Annotated[list[Count], Field(min_length=2, max_length=2)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Field(_Part):
    shape: list[Count]
    dtype: str
    ragged: bool


class _Fields(RootModel[dict[str, "_Field | _Fields"]]):
    pass


class _Rule(_Part):
    kind: str


class _Settings(_Part):
    capacity: Positive
    batch_size: Positive | None
    max_staleness: Count | None
    sampler: _Rule
    limiter: _Rule | None
    view: _Rule | None
    fields: _Fields | None
    transform: bool


class _Shard(_Part):
    capacity: Positive
    first: Count
    rows: Count
    inserted: int
    dropped: Count
    issued: Count
    inherits: bool
    floor: Count
    highest: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    streams: Count
    random: Annotated[list[Annotated[int, Field(ge=0, lt=2**64)]], Field(min_length=3, max_length=3)]


class _Table(_Part):
    settings: _Settings
    group: str
    shards: list[_Shard]
    capacities: list[Count]
    tag: Count
    eras: Annotated[list[Pair], Field(min_length=1)]
    sampled: Count
    version: Count
    seed: Annotated[int, Field(ge=0)]
    runs: list[Annotated[list[Count], Field(min_length=3, max_length=3)]] = []  # shard, first row, rows

    @model_validator(mode="after")
    def _check_shards(self) -> "_Table":
        if self.settings.fields and not 0 < len(self.shards) == len(self.capacities):
            raise ValueError("it does not have a shard for each capacity")
        for source, start, rows in self.runs:
            if source >= len(self.shards) or start + rows > self.shards[source].rows:
                raise ValueError(f"shard {source} lacks rows of the queue")
        return self


class _Weights(_Part):
    version: Count
    owner: Count


class _Identity(_Part):
    seed: Annotated[int, Field(ge=0)]
    params: dict[str, str]
    slurm_job: str | None


class Manifest(_Part):
    id: str
    run: str
    began: float
    time: Annotated[float, Field(ge=0, lt=1e11)]
    restart: Count
    owners: Annotated[int, Field(ge=1, le=100_000)]
    weights: _Weights
    states: Annotated[list[Pair], Field(min_length=1)]  # owner, learner
    tables: dict[str, _Table]
    identity: _Identity | None = None  # Version 1 has `settings` instead, or neither.

    @model_validator(mode="after")
    def _check_owners(self) -> "Manifest":
        named = max(self.weights.owner, *(owner for owner, _ in self.states))
        if named >= self.owners or any(len(table.shards) != self.owners for table in self.tables.values()):
            raise ValueError(f"its parts are not those of {self.owners:,} owners")
        return self


class Header(_Part):
    checksums: dict[str, Annotated[tuple[Positive, list[int]], Field(strict=False)]]  # rows a block, sums
    tensors: dict[str, list[Annotated[tuple[str, str, str, list[Count]], Field(strict=False)]]] = {}
    tables: Annotated[dict[Literal["table"], _Table], Field(min_length=1)] | None = None  # of `Table.save`


def check(model: type[BaseModel], content: Any) -> None:
    """Raises ValueError, with the first key that is wrong."""
    try:
        model.model_validate(content)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        key, what = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        raise ValueError(f"{key:.200}: {what}" if key else what) from None
