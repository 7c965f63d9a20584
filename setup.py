"""Ships the top-level `configs/` and `slurm/` inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = ("configs", "configs/fabrics", "slurm", "slurm/sites")
SHIPPED = {f"conduit_hpc.{folder.replace('/', '.')}": folder for folder in FOLDERS}

setup(
    packages=[*find_packages(include=["conduit_hpc*"]), *SHIPPED],
    package_dir={"conduit_hpc": "conduit_hpc", **SHIPPED},
    package_data={"": ["*.cu", "*.jinja", "*.sbatch", "*.yaml", "py.typed"]},
)
