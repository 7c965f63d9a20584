"""Numbers as people read them."""

import math


def readable_size(size: float) -> str:
    power = min(int(math.log2(max(size, 1)) // 10), 5)
    return f"{size / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def readable_time(seconds: float) -> str:
    size, unit = next(
        ((size, unit) for size, unit in [(1, "s"), (1e-3, "ms")] if seconds >= 0.9995 * size), (1e-6, "µs")
    )
    return f"{seconds:,.0f} s" if seconds >= 999 else f"{seconds / size:.3g} {unit}"


def readable_number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
