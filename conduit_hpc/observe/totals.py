"""Adds up the ranks' counters, and names the bottleneck. It needs neither torch nor MPI."""

from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

Counters = Mapping[str, Any]  # one line of counters.jsonl
NOTICEABLE = 0.2  # of the learners' time


class Role(NamedTuple):
    """Seconds are summed over its ranks."""

    ranks: list[Counters]

    @property
    def seconds(self) -> float:
        return sum(rank["seconds"] for rank in self.ranks)

    def time_in(self, section: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for rank in self.ranks:
            for name, entry in rank.get(section, {}).items():
                total[name] += entry["seconds"] if isinstance(entry, Mapping) else entry
        return total

    def share(self, seconds: float) -> float:
        """A rank's counters are read while it updates them, so a ratio can be slightly out of range."""
        return min(max(seconds / self.seconds, 0), 1) if self.seconds else 0

    def latency(self, call: str) -> tuple[float, float] | None:
        """The median of the ranks' medians, and the worst 99th percentile."""
        calls = [rank["calls"][call] for rank in self.ranks if call in rank["calls"]]
        return (median(one["median"] for one in calls), max(one["p99"] for one in calls)) if calls else None


class Totals:
    def __init__(self, counters: Iterable[Counters]) -> None:
        """The last of each rank counts."""
        newest = {entry["source"]: entry for entry in counters}.values()
        self.actors, self.learners, self.owners = (
            Role([entry for entry in newest if entry["source"].startswith(role)])
            for role in ("actor", "learner", "owner")
        )
        self.tables: dict[str, list[Counters]] = {}  # each owner's part
        for owner in self.owners.ranks:
            for name, table in owner["tables"].items():
                self.tables.setdefault(name, []).append(table)

    def flows(self) -> list[Counters]:
        return [
            part[flow]
            for table in self.tables.values()
            for part in table
            for flow in ("delivered", "ingested")
        ]

    def summed(self, table: str, flow: str, unit: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in self.tables[table]:
            total.update(part[flow][unit])
        return total

    def staleness(self, table: str) -> tuple[float, int]:
        """The mean and the most, in versions."""
        parts = [(sum(part["drawn"]["rows"].values()), part["staleness"]) for part in self.tables[table]]
        mean = sum(rows * its["mean"] for rows, its in parts) / max(sum(rows for rows, _ in parts), 1)
        return mean, max(its["most"] for _, its in parts)

    def bottleneck(self) -> str:
        """One sentence, with the setting to change."""
        learners = self.learners
        blocked, calls = learners.time_in("blocked"), learners.time_in("calls")
        if not calls.total():
            return "No learner has called the plane, so there is no bottleneck to name."
        waits = {
            "actors": blocked["rows"],
            "stragglers": blocked["learners"],
            "path": blocked["delivery"] + blocked["intake"] + blocked["owner"],
            "checkpoint": calls["checkpoint"],
            "push": calls["push"],
        }
        cause = max(waits, key=waits.__getitem__)
        share = learners.share(waits[cause])
        if share < NOTICEABLE:
            share = 1 - learners.share(calls.total())
            return (
                f"The learners are the bottleneck: they compute {share:.0%} of the time, "
                "so raise learners.count or make their step faster."
            )
        spent = f"the learners spend {share:.0%} of their time"
        if cause == "actors":
            for name, parts in self.tables.items():
                dropped, inserted = (
                    sum(part.get(key, 0) for part in parts) for key in ("dropped", "inserted")
                )
                if dropped > inserted / 2:
                    return (
                        f"Stale rows are the bottleneck: {spent} waiting, and {dropped / inserted:.0%} of "
                        "the rows are dropped, so pull weights more often "
                        f"or raise tables.{name}.max_staleness."
                    )
            is_choked = self.actors.share(self.actors.time_in("blocked")["intake"]) > 0.5
            if not is_choked:
                return f"The actors are the bottleneck: {spent} waiting for rows, so raise actors.count."
        if cause == "stragglers":
            return (
                f"The slowest learner is the bottleneck: {spent} waiting for each other, "
                "so even out their work or set learners.independent."
            )
        if cause == "checkpoint":
            return (
                f"Checkpoints are the bottleneck: {spent} saving, so save less often, or to a faster output."
            )
        if cause == "push":
            return f"Weights are the bottleneck: {spent} in push_weights, so push less often."
        return self._blame_the_path(spent)

    def _blame_the_path(self, spent: str) -> str:
        parts = [part for table in self.tables.values() for part in table]
        flows = self.flows()
        if 2 * sum(flow["link_seconds"] for flow in flows) > sum(flow["seconds"] for flow in flows):
            far = sum(flow["bytes"]["network"] - flow["bytes"]["node"] for flow in flows) > 0
            return (
                f"The link between {'nodes' if far else 'owners'} is the bottleneck: {spent} waiting for "
                "rows to cross it, so set fabric to a probed map and placement.rows to auto, "
                "or lower batch_size."
            )
        if any(part["schedule"]["is_pinned_off"] for part in parts):
            return f"The schedule is the bottleneck: {spent} waiting, so set schedule.overlap to auto."
        return (
            f"The owners are the bottleneck: {spent} waiting for rows to be copied, "
            "so give the owners more cores, or raise owners.count."
        )


def describe_schedule(schedule: Mapping[str, Any]) -> str:
    delivery, ingestion = schedule["delivery"], schedule["ingestion"]
    batches = f"{delivery['prefetch']} batches ahead, {delivery['steps']} a round"
    rows = f"in segments of {ingestion['segment']:,}"
    return (
        f"delivery {batches if delivery['overlap'] else 'without overlap'}; "
        f"ingestion {rows if ingestion['overlap'] else 'without overlap'}"
    )
