"""Suite `table`: an in-process Table against each peer's buffer."""

from typing import Any

from perf.contenders import CONTENDERS, GUEST
from perf.options import Options
from perf.remote import open_all, start_workers, take_turns
from perf.report import Metric, console, show_comparisons
from perf.workloads import BATCH, BLOCK, targets

METRICS = {
    "sample": Metric("sample", targets(3, 2, 1.4)),
    "add": Metric("add 1 row", targets(2, 2, 1)),
    "extend": Metric(f"extend {BLOCK} rows", targets(4, 2, 1.2)),
    "prioritized": Metric("prioritized", targets(5, 3, 2)),
}


def run(options: Options) -> dict[str, Any]:
    comparisons, capacities = [], {}
    # Fresh processes for each workload and one table in each bound the memory, and keep one
    # workload from shaping the allocator for the next.
    for workload in options.pick_workloads():
        with start_workers(options.pick_contenders(name for name in CONTENDERS if name != GUEST)) as workers:
            opened = None
            for operation in options.pick_operations(METRICS):
                console.log(f"table: {workload.name}, {operation}")
                prioritized = operation == "prioritized"
                if prioritized != opened:
                    rows = open_all(workers, workload, prioritized=prioritized)
                    capacities[f"{workload.name} {operation}"], opened = rows, prioritized
                able = {name: workers[name] for name in rows}
                timings = take_turns(able, operation, options.repeats, options.seconds)
                comparisons.append(METRICS[operation].compare(workload.name, timings))
    show_comparisons(f"Table: median µs a call, batch {BATCH}", comparisons)
    return {"comparisons": comparisons, "capacities": capacities}
