"""Chooses when, and in what grain, a table's rows travel: a pure function of its costs and its clients' pace.

It takes the shallowest schedule that loses hardly more time than the best, since that is the freshest and
needs least memory. A running job keeps its schedule for as long as that is a near miss, so it cannot flap.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from conduit_hpc.planning.costs import HANDOVER, WAKE, Costs
from conduit_hpc.planning.plan import Delivering, Grain, Ingesting

Choice = TypeVar("Choice", Delivering, Ingesting)

SLACK = 0.04  # of the least loss
NEGLIGIBLE_TO_LEARNERS = 0.0001  # of a step
NEGLIGIBLE_TO_OWNERS = 0.03  # of a core
DEAD_BAND = 2  # A schedule stays while it is the answer for some slack within this factor.
LONGEST_ROUND = 0.05  # seconds; writers are not served meanwhile
LINGER = 0.01  # seconds that a row may wait for its segment to fill


class Pace(NamedTuple):
    seconds: float  # that a learner computes between batches, or that pass between an owner's new rows
    crowding: float = 0  # from 0 to 1: how much of the owner's work takes a core from its clients
    rows: float = 1  # in a write


def delivery_loss(costs: Costs, pace: Pace, choice: Delivering) -> float:
    """The seconds that the experience path adds to a learner's step."""
    (prefetch, steps), (copy, link) = choice, costs.batch
    first = WAKE + costs.round + copy + link  # from asking to the first batch
    if not prefetch:
        return first + WAKE + HANDOVER
    work = copy + costs.round / steps
    late = (first - (prefetch - steps + 1) * pace.seconds) / steps
    return HANDOVER / steps + max(pace.crowding * work, work + link - pace.seconds, late)


def ingestion_loss(costs: Costs, pace: Pace, choice: Ingesting) -> float:
    """The seconds that the writers wait, and that the owner's core is busy, for each row."""
    copy, link = costs.row
    if not choice.overlap:
        return (2 * WAKE + costs.round) / pace.rows + copy + link
    return costs.round / max(choice.segment, pace.rows) + pace.crowding * copy


def _shallowest(
    choices: Sequence[Choice], loss: Callable[[Choice], float], negligible: float, current: Choice | None
) -> Choice:
    losses = list(map(loss, choices))
    least = min(losses)

    def first_within(factor: float) -> int:
        most = least + factor * (SLACK * least + negligible)
        return next(index for index, its in enumerate(losses) if its <= most)

    if (
        current
        and current in choices
        and first_within(DEAD_BAND) <= choices.index(current) <= first_within(1 / DEAD_BAND)
    ):
        return current
    return choices[first_within(1)]


def schedule_delivery(
    grain: Grain, costs: Costs, pace: Pace, current: Delivering | None = None
) -> Delivering:
    overlapping = [choice for choice in grain.deliveries if choice.prefetch]
    choices = [choice for choice in overlapping if choice.steps * sum(costs.batch) <= LONGEST_ROUND]
    choices = choices or overlapping[:1]
    if not choices or _is_crowded(pace, current and not current.prefetch):
        choices = [choice for choice in grain.deliveries if not choice.prefetch] + choices
    negligible = NEGLIGIBLE_TO_LEARNERS * pace.seconds
    return _shallowest(choices, lambda choice: delivery_loss(costs, pace, choice), negligible, current)


def schedule_ingestion(grain: Grain, costs: Costs, pace: Pace, current: Ingesting | None = None) -> Ingesting:
    overlapping = [choice for choice in grain.ingestions if choice.overlap]
    choices = [choice for choice in overlapping if choice.segment * pace.seconds <= LINGER] or overlapping[:1]

    def loss(choice: Ingesting) -> float:
        return ingestion_loss(costs, pace, choice)

    if not choices or _is_crowded(pace, current and not current.overlap):
        waiting = [choice for choice in grain.ingestions if not choice.overlap]
        # What a writer waits for is never negligible.
        if waiting and not _shallowest(waiting + choices[-1:], loss, 0, current).overlap:
            return waiting[0]
    return _shallowest(choices, loss, NEGLIGIBLE_TO_OWNERS * pace.seconds, current)


def rest_between_rounds(pace: Pace, choice: Delivering) -> float:
    """How long an owner may sleep unwoken. Where cores are short, each look for work costs a client."""
    return min((choice.prefetch - choice.steps) * pace.seconds / 2, LINGER) * (pace.crowding > 0.5)


def _is_crowded(pace: Pace, was: object) -> bool:
    """Only then may overlap go off."""
    return pace.crowding > (0.5 if was else 0.75)
