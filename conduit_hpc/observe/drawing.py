"""Draws one node of a plan: its memories, what they hold, and the links between them."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from conduit_hpc.observe.terminal import escape_text
from conduit_hpc.planning.plan import Plan
from conduit_hpc.planning.traffic import Forecast
from conduit_hpc.units import readable_size

IDLE, USED, BUSIEST = "#c5c9cf", "#2b6cb0", "#c53030"


def draw_node(plan: Plan, forecast: Forecast, path: Path) -> None:
    """The first learner's node."""
    n = plan.all("learner")[0].node
    kind = plan.nodes[n].kind
    gpus, nics = [f"gpu{i}" for i in range(len(kind.gpus))], [f"nic{i}" for i in range(len(kind.nics))]
    angles = np.pi / 2 - 2 * np.pi * (np.arange(len(gpus)) + 0.5) / max(len(gpus), 1)
    places = {gpu: (1.25 * np.cos(angle), np.sin(angle)) for gpu, angle in zip(gpus, angles, strict=True)}
    places |= {"host": (-2.1, 0.0), "network": (2.9, 0.0)}
    places |= {nic: (2.1, (len(nics) - 1 - 2 * i) / max(len(nics), 4)) for i, nic in enumerate(nics)}
    if any(kind.paths(gpu, "switch") for gpu in gpus):
        places["switch"] = (0.0, 0.0)

    figure = Figure((11, 5.6), layout="constrained")
    axes = figure.subplots()
    loads = {name: seconds for (node, name), seconds in forecast.loads.items() if node == n and "→" in name}
    ends = list(places)
    for first, second in [(a, b) for i, a in enumerate(ends) for b in ends[i + 1 :] if kind.paths(a, b)]:
        bandwidth = max(rate.bandwidth for rate in kind.paths(first, second).values())
        load = max(loads.get(f"{first} → {second}", 0), loads.get(f"{second} → {first}", 0))
        colour = IDLE if not load else BUSIEST if load > 0.99 * max(loads.values()) else USED
        (x, y), is_host = np.transpose([places[first], places[second]]), "host" in (first, second)
        axes.plot(
            x,
            y,
            ":" if is_host and not load else "-",
            color=colour,
            linewidth=1 + bandwidth**0.5 / 1e5,
            zorder=1 + bool(load),
        )
        if load or not is_host:
            label = {"ha": "center", "va": "center", "size": 8, "backgroundcolor": "white", "zorder": 3}
            axes.text(0.42 * x[0] + 0.58 * x[1], 0.42 * y[0] + 0.58 * y[1], f"{bandwidth / 1e9:.3g}", **label)  # type: ignore[arg-type]

    held: dict[tuple[str, str], int] = {}
    for table in plan.tables:
        for owner in (owner for owner in plan.all("owner") if owner.node == n):
            fast = table.device_rows[owner.index] * table.on_device
            for end, rows in [(f"gpu{owner.gpu}", fast), ("host", table.capacities[owner.index] - fast)]:
                held[end, table.name] = held.get((end, table.name), 0) + rows * table.schema.record_size
    for end, (x, y) in places.items():
        lines = [
            seat.name
            for seat in plan.all("learner")
            if seat.node == n and end == ("host" if seat.gpu is None else f"gpu{seat.gpu}")
        ]
        shards = [
            f"{escape_text(name)}: {readable_size(size)}"
            for (its, name), size in held.items()
            if its == end and size
        ]
        frame = {
            "boxstyle": "round,pad=0.5",
            "facecolor": "#dcebfa" if shards else "white",
            "edgecolor": "#4a5568",
        }
        axes.text(
            x,
            y,
            "\n".join([end, *lines, *shards]),
            ha="center",
            va="center",
            size=9,
            bbox=frame,
            zorder=4,
            parse_math=False,
        )
    axes.set_title(f"{plan.nodes[n].name}: links in GB/s, blue if used and red if busiest", parse_math=False)
    axes.set(xlim=(-2.6, 3.3), ylim=(-1.25, 1.25))
    axes.axis("off")
    figure.savefig(path)
