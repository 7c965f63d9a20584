"""A run's logged scalars as curves."""

import base64
import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

MOST_CURVES, MOST_POINTS = 12, 200
MAX_PLOTTED_EXPONENT = 20  # Larger and smaller magnitudes are rescaled, since their sums and ranges overflow.
_AXES = ("steps", "step")  # A scalar of this name is the others' horizontal axis.
_LINE, _INK = "#3b82c4", "#7b8591"  # legible on light and dark pages


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _rescale_values(values: Any) -> tuple[Any, str]:
    """Return values that matplotlib can plot, and the factor that the axis's label must name."""
    magnitude = np.abs(values).max()
    exponent = math.floor(math.log10(magnitude)) if magnitude else 0
    if abs(exponent) <= MAX_PLOTTED_EXPONENT:
        return values, ""
    half_exponent = exponent // 2  # 10 ** -324 itself is 0 in float64.
    return values / 10.0**half_exponent / 10.0 ** (exponent - half_exponent), f" (x 1e{exponent})"


def curves(entries: Iterable[Any]) -> dict[str, str]:
    """A data URL for each scalar, with returns and rewards first."""
    series: dict[str, list[tuple[float, float, float]]] = {}
    for entry in entries:
        scalars = {name: value for name, value in entry["scalars"].items() if _is_finite(value)}
        step = next((scalars[axis] for axis in _AXES if axis in scalars), np.nan)
        for name, value in scalars.items():
            if name not in _AXES or len(entry["scalars"]) == 1 < value:
                series.setdefault(name, []).append((step, entry["time"], value))
    names = sorted(series, key=lambda name: "return" not in name and "reward" not in name)
    return {name: _curve(*np.array(series[name]).T) for name in names[:MOST_CURVES]}


def _curve(steps: Any, times: Any, values: Any) -> str:
    """Many points become a mean, and a band from the least to the most."""
    by_time = np.isnan(steps).any()
    positions, position_factor = _rescale_values(times - times.min() if by_time else steps)
    values, value_factor = _rescale_values(values)
    groups = np.array_split(np.argsort(positions, kind="stable"), min(len(positions), MOST_POINTS))
    x, mean, least, most = np.array(
        [(positions[its].mean(), values[its].mean(), values[its].min(), values[its].max()) for its in groups]
    ).T
    figure = Figure(figsize=(4.6, 2.5), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(x, least, most, color=_LINE, alpha=0.2, linewidth=0)
    axes.plot(x, mean, color=_LINE, linewidth=1.4, marker="." if len(x) < 20 else "")
    axes.set_xlabel(("seconds" if by_time else "steps") + position_factor, color=_INK)
    axes.set_ylabel(value_factor.strip(), color=_INK)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(colors=_INK, length=0, labelsize=9)
    axes.grid(color=_INK, alpha=0.2)
    axes.spines[:].set_visible(False)
    figure.savefig(picture := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
