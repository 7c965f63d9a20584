"""Run suites. A suite is a module of this package with `run(options)`, which returns its raw results."""

import importlib

from perf.options import Options
from perf.report import save


def main() -> None:
    options = Options.parse()
    suites = {name: importlib.import_module(f"perf.{name}") for name in options.suites}
    for name, suite in suites.items():
        save(name, options, suite.run(options))


if __name__ == "__main__":
    main()
