"""`conduit report`: one HTML page on a run, with nothing to fetch."""

import json
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import jinja2

from conduit_hpc.observe import charts
from conduit_hpc.observe.terminal import escape_text
from conduit_hpc.observe.totals import Role, Totals, describe_schedule
from conduit_hpc.planning.job import JobError
from conduit_hpc.units import readable_size, readable_time

MOST_OWNERS = 32  # listed under placement
_PARTS = {  # of a role's time: its label, and its colour
    "compute": ("compute", "#3b82c4"),
    "calls": ("inside calls", "#d9822b"),
    "rows": ("waiting for rows", "#8e6bbf"),
    "learners": ("waiting for other learners", "#c75d9b"),
    "delivery": ("waiting for delivery", "#d14343"),
    "room": ("held back by a limiter or queue", "#8e6bbf"),
    "intake": ("waiting for intake", "#d14343"),
    "weights": ("waiting for weights", "#5ba89a"),
    "owner": ("waiting for the owner", "#a8562f"),
    "copy": ("copying", "#3b82c4"),
    "link": ("on links", "#d14343"),
    "weights relay": ("relaying weights", "#5ba89a"),
    "save": ("saving", "#a8562f"),
    "idle": ("idle", "#9aa4af"),
}


def _lines(path: Path) -> list[Any]:
    """A job that was killed may have left half a line, and one with a full disk no file."""
    entries = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                entries.append(json.loads(line))
    return entries


def _escape_value(value: Any) -> Any:
    """HTML escaping leaves control characters as they are, and lone surrogates, which UTF-8 cannot encode."""
    return escape_text(value) if type(value) is str else value


def _split(role: Role, parts: dict[str, float]) -> list[tuple[str, str, float]]:
    return [
        (*_PARTS[part], role.share(seconds)) for part, seconds in parts.items() if role.share(seconds) >= 5e-4
    ]


def _time_splits(totals: Totals) -> dict[str, Any]:
    splits = {}
    for name, role in [("Learners", totals.learners), ("Actors", totals.actors)]:
        exposed, blocked = role.time_in("calls").total(), role.time_in("blocked")
        parts = {"compute": role.seconds - exposed, "calls": exposed - blocked.total(), **blocked}
        if role.ranks:
            splits[name] = role, _split(role, parts), role.share(exposed)
    owners, work = totals.owners, totals.owners.time_in("work")
    link = sum(flow["link_seconds"] for flow in totals.flows())
    parts = {"copy": work["deliver"] + work["ingest"] - link, "link": link}
    parts |= {
        "weights relay": work["weights relay"],
        "save": work["save"],
        "idle": owners.seconds - work.total(),
    }
    return splits | {"Owners": (owners, _split(owners, parts), None)}


def write_report(folder: Path, page: Path) -> str:
    """Returns the sentence on the bottleneck. Only the curves reach back beyond the last restart."""
    try:
        run = json.loads((folder / "run.json").read_bytes())
        metrics, counters = _lines(folder / "metrics.jsonl"), _lines(folder / "counters.jsonl")
    except (OSError, ValueError) as error:
        raise JobError(f"'{folder}' is not the output of a job: {error}") from None
    totals = Totals(entry for entry in counters if entry["time"] >= run["began"] - 1)
    if not (totals.learners.ranks and totals.owners.ranks):
        raise JobError(f"the job in '{folder}' has written no counters yet")

    loader = jinja2.PackageLoader("conduit_hpc.observe", "")
    pages = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_escape_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {"time": readable_time, "size": readable_size, "schedule": describe_schedule}
    pages.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format}
    html = pages.get_template("report.html.jinja").render(
        name=folder.resolve().name,
        run=run,
        began=datetime.fromtimestamp(run["began"]).strftime("%Y-%m-%d %H:%M"),
        lasted=timedelta(seconds=round(max(rank["seconds"] for rank in totals.owners.ranks))),
        totals=totals,
        splits=_time_splits(totals),
        curves=charts.curves(entry for entry in metrics if entry["time"] >= run["first_began"] - 1),
        most_owners=MOST_OWNERS,
    )
    try:
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise JobError(f"cannot write '{page}': {error.strerror}") from None
    return totals.bottleneck()
