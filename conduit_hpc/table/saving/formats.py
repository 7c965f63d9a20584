"""Names the data formats that `load` does not read, for its error message."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path

from conduit_hpc.table.saving.datasets import MINARI_FILE_NAME

_SUPPORTED_FORMATS = "a saved table, a checkpoint, or an HDF5 file of Minari, D4RL, d3rlpy or robomimic"
_RLDS = "RLDS (TensorFlow Datasets, TFRecord)"
# Patterns of files that identify a directory's format, the most specific first.
_FORMATS_BY_PATTERN = {
    "meta/info.json": "LeRobot",
    "dataset_info.json": _RLDS,
    "*/dataset_info.json": _RLDS,
    ".zgroup": "Zarr",
    ".zarray": "Zarr",
    "zarr.json": "Zarr",
}
_FORMATS_BY_SIGNATURE = {
    b"\x93NUMPY": "NumPy npy",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\x1f\x8b": "gzip",
    b"version https://git-lfs": "Git LFS pointer (run `git lfs pull`)",
    **{bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)},
}
_FORMATS_BY_ZIP_MEMBER = {
    ".zgroup": "Zarr",
    ".zarray": "Zarr",
    "zarr.json": "Zarr",
    "data.pkl": "PyTorch pickle",
    ".npy": "NumPy npz",
}
_FORMATS_BY_SUFFIX = {
    ".arrow": "Arrow",
    ".csv": "CSV",
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".pickle": "pickle",
    ".pkl": "pickle",
}
_HDF5_SUFFIXES = (".h5", ".hdf5")


def check_format(path: Path) -> None:
    """Raise ValueError if `path` is recognizably not one of the supported formats."""
    if name := _identify_directory(path) if path.is_dir() else _identify_file(path):
        raise ValueError(f"its format, {name}, is not supported: `load` reads {_SUPPORTED_FORMATS}")
    if not path.is_dir():
        return
    data_sets = [file.parent.parent for file in path.glob(f"*/data/{MINARI_FILE_NAME}")]
    data_sets += [file for file in path.iterdir() if file.suffix in _HDF5_SUFFIXES]
    if data_sets:
        raise ValueError(f"it is a directory of data sets: name one of them, such as '{min(data_sets)}'")


def _identify_directory(path: Path) -> str | None:
    for metadata_path in path / "metadata.json", path / "data" / "metadata.json":
        with suppress(OSError, KeyError, TypeError, ValueError):
            if (data_format := str(json.loads(metadata_path.read_text())["data_format"])) != "hdf5":
                return f"Minari {data_format.capitalize()}"
    for pattern, name in _FORMATS_BY_PATTERN.items():
        if any(path.glob(pattern)):
            return name
    files = sorted(path.iterdir())
    if any(file.suffix in _HDF5_SUFFIXES for file in files):
        return None
    data_files = (file for file in files if file.suffix != ".json")
    return next(filter(None, map(_identify_file, data_files)), None)


def _identify_file(path: Path) -> str | None:
    if not path.is_file():  # Opening a FIFO would block.
        return None
    if ".tfrecord" in path.name:  # TFRecord has no signature.
        return _RLDS
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            for ending, name in _FORMATS_BY_ZIP_MEMBER.items():
                if any(member.endswith(ending) for member in archive.namelist()):
                    return name
        return "ZIP"
    names = [name for signature, name in _FORMATS_BY_SIGNATURE.items() if start.startswith(signature)]
    return names[0] if names else _FORMATS_BY_SUFFIX.get(path.suffix)
