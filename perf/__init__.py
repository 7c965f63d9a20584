"""Benchmarks of conduit_hpc beside its peers. Run `python -m perf --help` from the checkout's root."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "runs" / "bench"
