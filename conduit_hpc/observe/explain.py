"""A plan for people and for programs."""

from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from conduit_hpc.observe.terminal import escape_text
from conduit_hpc.observe.totals import describe_schedule
from conduit_hpc.planning import costs
from conduit_hpc.planning.costs import samples_per_insert
from conduit_hpc.planning.plan import Plan, TablePlan
from conduit_hpc.planning.scheduler import Pace, delivery_loss, schedule_delivery, schedule_ingestion
from conduit_hpc.units import readable_size, readable_time

if TYPE_CHECKING:
    from conduit_hpc.planning.traffic import Forecast


USUAL_STEP = 0.01  # seconds


def schedule_of(plan: Plan, table: TablePlan, step: float) -> dict[str, Any]:
    """What the first learner's owner would choose for a learner's step of so many seconds."""
    owner, spec = plan.all("owner")[plan.all("learner")[0].owner], table.spec
    node, its = plan.nodes[owner.node], costs.predicted(plan, table, owner)
    cores = sum(len(domain.core_set) for domain in node.kind.numa)
    crowding = float(len(node.ranks) > cores and not plan.learners_on_device)
    rows = table.batch_size * table.learners / len(table.capacities) / samples_per_insert(spec)
    delivering = schedule_delivery(table.grain, its, Pace(step, crowding))
    ingesting = schedule_ingestion(table.grain, its, Pace(step / rows, crowding))
    return {
        "delivery": {"overlap": delivering.prefetch > 0, **delivering._asdict()},
        "ingestion": ingesting._asdict(),
        "lost_seconds": delivery_loss(its, Pace(step, crowding), delivering),
    }


def as_data(plan: Plan, step: float = USUAL_STEP) -> dict[str, Any]:
    owners, tables = plan.all("owner"), {}
    for table in plan.tables:
        shards = [
            {
                "owner": owner.index,
                "node": owner.node,
                "gpu": owner.gpu,
                "rows": {"device": fast * table.on_device, "host": rows - fast * table.on_device},
            }
            for owner, rows, fast in zip(owners, table.capacities, table.device_rows, strict=True)
        ]
        tables[table.name] = {
            "row_bytes": table.schema.record_size,
            "prefetch": table.grain.prefetch,
            "schedule": schedule_of(plan, table, step),
            "shards": shards,
        }
    return {
        "nodes": [
            {"name": node.name, "type": node.kind.name, "path_within": near, "path_beyond": far}
            for node, (near, far) in zip(plan.nodes, plan.paths, strict=True)
        ],
        "ranks": [vars(seat) for seat in plan.seats],
        "tables": tables,
    }


def _span(numbers: list[int]) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"


def show(plan: Plan, forecast: "Forecast", origin: str, step: float) -> None:
    console, data = Console(markup=False, highlight=False, emoji=False), as_data(plan, step)
    console.print(plan.summary(), soft_wrap=True)
    clients = Counter((seat.owner, seat.role) for seat in plan.seats)
    for name, table in data["tables"].items():
        shards: dict[int, list[Any]] = {}
        for shard in table["shards"]:
            shards.setdefault(shard["node"], []).append(shard)

        def cells(shard: Any, size: int = table["row_bytes"]) -> list[str]:
            serves = [str(clients[shard["owner"], role]) for role in ("learner", "actor")]
            held = [readable_size(rows * size) if rows else "-" for rows in shard["rows"].values()]
            return ["-" if shard["gpu"] is None else str(shard["gpu"]), *serves, *held]

        lines = Table(
            "node", "GPU", "learners", "actors", "on device", "on host", "rows", box=box.SIMPLE_HEAD
        )
        for _, alike in groupby(shards, lambda node, shards=shards: list(map(cells, shards[node]))):  # type: ignore[misc]
            nodes = list(alike)
            for shard in shards[nodes[0]]:
                lines.add_row(_span(nodes), *cells(shard), f"{sum(shard['rows'].values()):,}")
        console.print(f"\nTable '{escape_text(name)}', a line for each owner:", lines, sep="")
        console.print(
            f"For steps of {readable_time(step)}: {describe_schedule(table['schedule'])}. "
            f"A learner would lose {readable_time(table['schedule']['lost_seconds'])} a step.\n",
            soft_wrap=True,
        )
    ranks = Counter(len(node.ranks) for node in plan.nodes)
    console.print(f"Ranks: {len(plan.seats):,}, {' or '.join(map(str, sorted(ranks)))} a node.")
    console.print(f"Bottleneck: {escape_text(forecast.bottleneck)}.", soft_wrap=True)
    console.print(
        f"Predicted from {origin} figures: {readable_time(forecast.seconds)} of transfers a step.",
        soft_wrap=True,
    )
    if plan.device_transfers and origin == "published":
        console.print(
            "A job stages through the host until `conduit probe` has tested GPU-aware MPI.", soft_wrap=True
        )
