"""Where a checkpoint's files store the learners' states and the weights, both encoded by `encode_state`."""

from collections.abc import Mapping

import torch

from conduit_hpc.plane.state import encode_state
from conduit_hpc.table.saving.archive import Archive, ArchiveWriter
from conduit_hpc.table.saving.tensors import load_tensors, save_tensors

_WEIGHTS_GROUP = "pushed_weights"
_VERSION_1_WEIGHTS_GROUP = "weights"  # a flat mapping of tensors, without an outline


def save_state(archive: ArchiveWriter, learner: int, tensors: Mapping[str, torch.Tensor]) -> None:
    save_tensors(archive, f"states/{learner}", tensors)


def load_state(archive: Archive, learner: int) -> dict[str, torch.Tensor]:
    return load_tensors(archive, f"states/{learner}")


def save_weights(archive: ArchiveWriter, tensors: Mapping[str, torch.Tensor]) -> None:
    save_tensors(archive, _WEIGHTS_GROUP, tensors)


def load_weights(archive: Archive) -> dict[str, torch.Tensor]:
    if _VERSION_1_WEIGHTS_GROUP in archive.header.get("tensors", {}):
        return encode_state(load_tensors(archive, _VERSION_1_WEIGHTS_GROUP), "source")
    return load_tensors(archive, _WEIGHTS_GROUP)
