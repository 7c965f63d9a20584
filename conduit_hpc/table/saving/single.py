"""`Table.save`: one shard in one file, which takes the place of an older one only when it is whole."""

import uuid
from pathlib import Path
from typing import Any

from conduit_hpc.table.saving.archive import flush_folder, writing
from conduit_hpc.table.saving.snapshot import save_shard
from conduit_hpc.table.shard import Shard

GROUP = "table"


def save_table(path: Path, shard: Shard | None, entry: dict[str, Any]) -> None:
    path = path.resolve()  # A link stays one.
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.part")
    try:
        with writing(partial) as archive:
            if path.is_file():
                partial.chmod(path.stat().st_mode)
            shards = [save_shard(archive, GROUP, shard, shard.oldest)] if shard else []
            archive.header["tables"] = {GROUP: entry | {"group": GROUP, "shards": shards}}
        partial.replace(path)
        flush_folder(path.parent)
    except OSError as error:
        raise OSError(error.errno, f"cannot save the table: {error.strerror or error}", str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
