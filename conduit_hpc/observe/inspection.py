"""`conduit inspect`: summarises a checkpoint or a saved table, and checks every byte of its data."""

from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

from conduit_hpc.observe.terminal import escape_text
from conduit_hpc.planning.job import JobError
from conduit_hpc.table.saving.saved import Checkpoint, SavedTable
from conduit_hpc.units import readable_size


def _fields(fields: Any, prefix: str = "") -> Iterator[str]:
    for name, field in (fields or {}).items():
        if isinstance(field.get("dtype"), str):
            yield f"{prefix}{name}: {field['dtype']}{field['shape']}{' ragged' * field['ragged']}"
        else:
            yield from _fields(field, f"{prefix}{name}.")


def _describe(name: str, table: SavedTable) -> Iterator[str]:
    settings = table.settings
    yield (
        f"Table '{name}': {sum(table.sizes):,} rows, for a capacity of {settings['capacity']:,}; "
        f"{table.total('inserted'):,} written in all"
    )
    for rule in filter(None, (settings[part] for part in ("sampler", "limiter", "view"))):
        options = ", ".join(f"{key}={value}" for key, value in rule.items() if key != "kind")
        yield f"  {rule['kind']}({options})"
    yield from (f"  {field}" for field in _fields(settings["fields"]))


def inspect(path: Path) -> None:
    try:
        with closing(Checkpoint(path)) as checkpoint:
            manifest, size = checkpoint.manifest, sum(file.stat().st_size for file in checkpoint.files)
            title = f"{checkpoint.path}: {readable_size(size)}, format version {checkpoint.format_version}"
            print(escape_text(title))
            if "owners" in manifest:
                print(
                    f"Saved {datetime.fromtimestamp(manifest['time']):%Y-%m-%d %H:%M:%S}. "
                    f"Owners: {manifest['owners']}. Learners' states: {len(manifest['states'])}. "
                    f"Weights: version {manifest['weights']['version']}. Restarts: {manifest['restart']}."
                )
            for name in manifest["tables"]:
                print(*map(escape_text, _describe(name, checkpoint.table(name))), sep="\n", flush=True)
            checkpoint.verify()
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise JobError(str(error)) from None
    print("Every checksum holds.")
