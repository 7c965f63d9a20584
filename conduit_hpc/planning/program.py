"""A linear program that minimises the time of the busiest resource."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from scipy import optimize, sparse

from conduit_hpc.memory.base import Floats

TIE_WEIGHT = 1e-4  # Among placements that are as fast, the one with the least work in all wins.

Terms = Mapping[int, float]  # a coefficient for each variable
Resource = tuple[int, str]  # the first of a group's nodes, and the name of a link or an owner there


class Program:
    """All variables are at least 0. Variable 0 is the time."""

    def __init__(self) -> None:
        self._count = 1
        self._equal: list[tuple[Terms, float]] = []
        self._at_most: list[tuple[Terms, float]] = []
        self._loads: list[tuple[Resource, int, float, str]] = []

    def variable(self) -> int:
        self._count += 1
        return self._count - 1

    def equal(self, terms: Terms, value: float) -> None:
        self._equal.append((terms, value))

    def at_most(self, terms: Terms, value: float) -> None:
        self._at_most.append((terms, value))

    def load(self, resource: Resource, variable: int, seconds: float, cause: str) -> None:
        self._loads.append((resource, variable, seconds, cause))

    def solve(self) -> Floats | None:
        """The variables' values, or None if the constraints cannot be met."""
        unit = np.median([seconds for _, _, seconds, _ in self._loads if seconds] or [1])
        costs = np.append(1.0, np.zeros(self._count - 1))
        loads: defaultdict[Resource, dict[int, float]] = defaultdict(lambda: {0: -1.0})
        for resource, variable, seconds, _ in self._loads:
            loads[resource][variable] = loads[resource].get(variable, 0) + seconds / unit
            costs[variable] += TIE_WEIGHT * seconds / unit
        at_most = [*self._at_most, *((load, 0.0) for load in loads.values())]
        result = optimize.linprog(costs, *self._matrix(at_most), *self._matrix(self._equal))
        return np.where(result.x > 1e-9, result.x, 0) if result.success else None

    def causes(self, values: Floats) -> dict[Resource, dict[str, float]]:
        """The seconds that each resource is busy, by cause."""
        causes: defaultdict[Resource, dict[str, float]] = defaultdict(dict)
        for resource, variable, seconds, cause in self._loads:
            causes[resource][cause] = causes[resource].get(cause, 0) + seconds * values[variable]
        return causes

    def _matrix(self, rows: list[tuple[Terms, float]]) -> tuple[sparse.coo_array, list[float]]:
        entries = [(row, *term) for row, (terms, _) in enumerate(rows) for term in terms.items()]
        lines, columns, values = zip(*entries, strict=True)
        return sparse.coo_array((values, (lines, columns)), (len(rows), self._count)), [
            value for _, value in rows
        ]
