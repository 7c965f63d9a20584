"""`conduit sbatch`: a job script for a site, from one template and the site's settings."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import jinja2
from pydantic import Field

from conduit_hpc import config
from conduit_hpc.plane.origin import UnreadableCheckpointError, build_identity, select_checkpoint
from conduit_hpc.planning.job import Job, JobError, Section, Whole

WARNING_SECONDS = 300  # before the time limit
DEFAULT_TIME = "2:00:00"
SITES = "slurm/sites"
Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*$")]


class Site(Section):
    about: Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")] = "this site"
    fabric: str | None = None  # a map with which to count the ranks, and to check that the job fits
    gpus: Whole = 0  # on a node
    mpi: Name = "pmi2"  # srun's plug-in
    cache: str = "/tmp"  # on each node
    directives: dict[Name, str] = Field(default_factory=dict)
    setup: list[str] = Field(default_factory=list)  # shell commands
    environment: dict[Annotated[Name, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default_factory=dict)


def _quote(value: Any) -> str:
    text = str(value)
    if re.search("[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]", text):
        raise JobError(
            f"{text!r} has a line break or another control character, which a job script cannot take"
        )
    return shlex.quote(text)


def _directive(value: Any) -> str:
    """sbatch reads quotes as a shell does, but takes a backslash for an escape even within them."""
    if "\\" in str(value) or not str(value):
        raise JobError(f"{str(value)!r} cannot be the value of an sbatch option")
    return _quote(value)


def _count_ranks(job: Job, site: Site, folder: Path, nodes: int) -> int:
    """It also refuses what would otherwise fail only after the wait in the queue."""
    for role in ("actors", "learners"):
        if getattr(job, role).count and not getattr(job, role).run:
            raise JobError(f"the key '{role}.run' is missing")
    if site.fabric:
        fabric = config.load_fabric(site.fabric, folder)

        from conduit_hpc.planning.offline import plan_on

        return len(plan_on(job, fabric, nodes).seats)
    in_use = min(site.gpus * nodes, job.learners.count) * (job.learners.device != "cpu")
    if (owners := job.owners.count or max(nodes, in_use)) < nodes:
        raise JobError(f"owners.count: each of the {nodes} nodes needs an owner")

    from conduit_hpc.planning.tables import resolve

    for name, table in job.tables.items():
        resolve(name, table, job.learners, owners)
    return job.actors.count + job.learners.count + owners


def render(
    job_file: str, overrides: Sequence[str], site_name: str, nodes: int, options: Mapping[str, str | None]
) -> str:
    """`options` are sbatch's, without their dashes. They take the place of the site's."""
    site = config.load_model(Site, site_name, "site", SITES)
    for value in (job_file, *overrides):
        _quote(value)
    job, _, fabric = config.load_whole(job_file, overrides)
    output, path = Path(job.output).expanduser().absolute(), config.find(job_file).absolute()
    if not job.resume and os.path.isdir(output) and any(output.glob("checkpoints/[0-9]*[0-9]")):
        raise JobError(f"'{output}' has an earlier run's checkpoints: pass resume=true, or another output")
    if job.resume and "dependency" not in {**site.directives, **options}:  # The other job may yet save.
        with suppress(UnreadableCheckpointError):  # The compute nodes may have other permissions.
            select_checkpoint(job, build_identity(job), output)
    ranks = _count_ranks(job, site, config.find(site_name, "site", SITES).parent, nodes)
    directives = {
        "job-name": path.stem,
        "nodes": nodes,
        "ntasks": max(ranks, 2 * nodes),
        "time": DEFAULT_TIME,
    }
    directives |= {"gpus-per-node": site.gpus or None, "signal": f"USR1@{WARNING_SECONDS}", **site.directives}
    directives |= {name: value for name, value in options.items() if value is not None}

    scripts = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    scripts.filters |= {"quote": _quote, "directive": _directive}
    return scripts.from_string(config.shipped_at("slurm/base.sbatch.jinja").read_text()).render(
        site=site,
        directives={name: value for name, value in directives.items() if value is not None},
        folder=Path.cwd(),
        python=sys.executable,
        output=output,
        job=[path, *overrides],
        probes=fabric is None,
        resumes=job.resume,
        ranks=ranks,
    )


def submit(script: str) -> int:
    """The exit status."""
    if not shutil.which("sbatch"):
        raise JobError("there is no sbatch here: submit from a login node")
    return subprocess.run(["sbatch"], input=script.encode(errors="surrogateescape")).returncode
