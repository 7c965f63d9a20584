"""Where a job starts from: nothing, or the checkpoint that its `resume` key selects."""

import fcntl
import json
import os
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from conduit_hpc.observe.terminal import escape_text, print_message
from conduit_hpc.planning.job import Job, JobError

INTERRUPTED = "interrupted"  # a file in the output, left by a job that a signal stopped and that can resume
SLURM_JOB_VARIABLE = "CONDUIT_SLURM_JOB_ID"  # The local launcher hides SLURM_JOB_ID from mpiexec.
MAX_LISTED_KEYS = 20


class UnreadableCheckpointError(JobError):
    pass


class Origin(NamedTuple):
    run: str  # shared by a job and all that continue it. Retention deletes only checkpoints with this id.
    began: float  # the first of those
    identity: dict[str, Any]  # `seed`, digests of `params`, and `slurm_job`
    restart: int = 0
    path: Path | None = None
    manifest: Any = None

    @property
    def version(self) -> int:
        """Of the weights."""
        return self.manifest["weights"]["version"] if self.path else 0

    def build_manifest_entries(self) -> dict[str, Any]:
        return {"run": self.run, "began": self.began, "identity": self.identity, "restart": self.restart}

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """The checkpoint, or None."""
        if not self.path:
            yield None
            return
        from conduit_hpc.table.saving.saved import Checkpoint

        with _wrap_errors(self.path), closing(Checkpoint(self.path, self.manifest)) as checkpoint:
            yield checkpoint


class Selection(NamedTuple):
    path: Path
    manifest: dict[str, Any]
    starts_new_run: bool = False


@contextmanager
def _wrap_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except (OSError, ValueError) as error:
        message = f"cannot resume from '{path}': {error}"
        if isinstance(error, FileNotFoundError) or "is damaged" in str(error):
            message += ". Move that folder away to resume from the checkpoint before it"
        raise UnreadableCheckpointError(message) from None


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")


def lock_directory(directory: Path, held: ExitStack) -> bool:
    """Lock it until `held` is closed. Return False only if another job has the lock."""
    with suppress(OSError):  # Some file systems have no locks.
        held.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def claim(output: Path, held: ExitStack) -> None:
    """Keeps a second job out. Where locks do not cross nodes, the job script's own claim does that."""
    if not lock_directory(output, held) and not is_requeued():  # After a requeue, a failed node may have it.
        raise JobError(f"output: a running job writes to '{output}': give each job its own")


def build_identity(job: Job) -> dict[str, Any]:
    from conduit_hpc.plane.identity import compute_param_digests

    return {
        "seed": job.seed,
        "params": compute_param_digests(job.params),
        "slurm_job": os.environ.get("SLURM_JOB_ID") or os.environ.get(SLURM_JOB_VARIABLE),
    }


def _list_checkpoints(output_directory: Path) -> list[Path]:
    """Return them newest first."""
    if not os.path.exists(output_directory / "checkpoints"):  # A first start then needs no HDF5 library.
        return []
    from conduit_hpc.table.saving.saved import checkpoints_in

    return checkpoints_in(output_directory)[::-1]


def _read_checkpoint(path: Path) -> Selection:
    from conduit_hpc.table.saving.saved import read_manifest

    with _wrap_errors(path):
        return Selection(path=path, manifest=read_manifest(path))


def _get_seed(manifest: dict[str, Any]) -> int | None:
    """Version 1 stores the job's seed in each table."""
    entries = [manifest["identity"]] if manifest.get("identity") else manifest["tables"].values()
    return next((entry["seed"] for entry in entries), None)


def _find_run(job: Job, identity: dict[str, Any], paths: list[Path]) -> Selection | None:
    """Return the newest checkpoint of the newest run with the job's seed and params, or else with its seed.

    `paths` are newest first. An unreadable one raises unless a newer one matches, since it may be the job's.
    """
    from conduit_hpc.plane.identity import compute_version_1_digest

    newest_by_run: dict[str, Selection] = {}
    for checkpoint in map(_read_checkpoint, paths):
        newest = newest_by_run.setdefault(checkpoint.manifest["run"], checkpoint)
        if saved_identity := newest.manifest.get("identity"):
            if saved_identity["seed"] == job.seed and saved_identity["params"] == identity["params"]:
                return newest
        elif checkpoint.manifest.get("settings") == compute_version_1_digest(job):
            return newest
    same_seed = [newest for newest in newest_by_run.values() if _get_seed(newest.manifest) == job.seed]
    version_1 = [newest for newest in same_seed if not newest.manifest.get("identity")]
    return next(iter(version_1 + same_seed), None)


def _check_params(checkpoint: Selection, identity: dict[str, Any]) -> None:
    if not (saved_identity := checkpoint.manifest.get("identity")):
        return
    if keys := sorted({key for key, _ in saved_identity["params"].items() ^ identity["params"].items()}):
        listed_keys = ", ".join(f"params.{escape_text(key):.100}" for key in keys[:MAX_LISTED_KEYS])
        if len(keys) > MAX_LISTED_KEYS:
            listed_keys += f" and {len(keys) - MAX_LISTED_KEYS:,} more keys"
        raise JobError(
            f"resume: the newest run with seed={identity['seed']} differs in {listed_keys}. To continue it "
            f"with the new values, pass resume={shlex.quote(str(checkpoint.path))} and to start a new run, "
            "pass another output"
        )


def _find_requeued_run(identity: dict[str, Any], output_directory: Path) -> Selection | None:
    """Return the newest checkpoint that this Slurm job saved before it was requeued.

    The job file may have been edited meanwhile, so equal params are only preferred.
    """
    same_seed = []
    for checkpoint in map(_read_checkpoint, _list_checkpoints(output_directory)):
        saved_identity = checkpoint.manifest.get("identity") or {}
        if saved_identity == identity:
            return checkpoint
        if identity["slurm_job"] and saved_identity | {"params": identity["params"]} == identity:
            same_seed.append(checkpoint)
    return next(iter(same_seed), None)


def _find_named_checkpoint(job: Job, identity: dict[str, Any], path: Path) -> Selection:
    """`path` is a checkpoint, one of its files, a job's output or the `checkpoints` directory in that."""
    directory = path.parent if os.path.isfile(path) else path
    if os.path.exists(directory / "manifest.json"):
        return _read_checkpoint(directory)
    output_directory = path.parent if path.name == "checkpoints" else path
    if not (paths := _list_checkpoints(output_directory)):
        raise JobError(
            f"resume: there is no checkpoint at {str(path)!r}: pass true, false, or the path of a job's "
            "checkpoint or output directory"
        )
    return _find_run(job, identity, paths) or _read_checkpoint(paths[0])


def select_checkpoint(job: Job, identity: dict[str, Any], output_directory: Path) -> Selection | None:
    """Apply `job.resume`. Return None for a start from scratch, and raise JobError for a rejected job."""
    if isinstance(job.resume, str):
        if is_requeued() and (checkpoint := _find_requeued_run(identity, output_directory)):
            return checkpoint
        # Under a new run id, retention leaves the named checkpoint and the rest of its run alone.
        path = Path(os.path.realpath(os.path.expanduser(job.resume)))
        return _find_named_checkpoint(job, identity, path)._replace(starts_new_run=True)
    if job.resume and (checkpoint := _find_run(job, identity, _list_checkpoints(output_directory))):
        _check_params(checkpoint, identity)
        return checkpoint
    return None


def _count_restarts(manifest: dict[str, Any], output_directory: Path) -> int:
    """Include the starts that ended before they saved, so that `plane.seed` differs from theirs."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        last_start = json.loads((output_directory / "run.json").read_bytes())
        if last_start["run"] == manifest["run"]:
            return max(manifest["restart"], last_start["restart"]) + 1
    return manifest["restart"] + 1


def find_origin(job: Job, output_directory: Path) -> Origin:
    identity = build_identity(job)
    origin = Origin(run=uuid.uuid4().hex, began=time.time(), identity=identity)
    if checkpoint := select_checkpoint(job, identity, output_directory):
        path, manifest, starts_new_run = checkpoint
        if missing := manifest["tables"].keys() - job.tables.keys():
            raise JobError(
                f"cannot resume from '{path}': it has a table {min(missing)!r}, which the job lacks"
            )
        print_message(f"resuming from {path}")
        origin = Origin(
            run=origin.run if starts_new_run else manifest["run"],
            began=manifest["began"],
            identity=identity,
            restart=_count_restarts(manifest, output_directory),
            path=path,
            manifest=manifest,
        )
    elif paths := _list_checkpoints(output_directory):
        reason = f"no earlier run has seed={job.seed}" if job.resume else "resume is false"
        print_message(f"starting a new run beside {paths[0]}, since {reason}")
    with suppress(OSError):
        (output_directory / INTERRUPTED).unlink()
    return origin
