"""Named tensors in an archive."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from conduit_hpc.table.field import Field, dtype_from
from conduit_hpc.table.saving.archive import Archive, ArchiveWriter, check_memory


def save_tensors(archive: ArchiveWriter, group: str, tensors: Mapping[str, torch.Tensor]) -> None:
    listed: list[Any] = []
    for name, tensor in tensors.items():
        dataset = f"{group}/{re.sub(r'^[.]?$|[^ -.0-~]', '_', name)}"
        dataset += f" {len(listed)}" * (dataset in archive.columns)
        bits = tensor.reshape(-1).view(torch.uint8).numpy().view(Field((name,), (), tensor.dtype).carrier)
        archive.array(dataset, bits.reshape(tensor.shape))
        listed.append([name, dataset, str(tensor.dtype), list(tensor.shape)])
    archive.header.setdefault("tensors", {})[group] = listed


def load_tensors(archive: Archive, group: str) -> dict[str, torch.Tensor]:
    with archive.blamed():
        listed = [
            (name, dataset, dtype_from(dtype, name), shape)
            for name, dataset, dtype, shape in archive.header["tensors"][group]
        ]
    for _, dataset, dtype, shape in listed:
        if math.prod(shape) * dtype.itemsize != archive[dataset].size:
            raise archive.fault(f"{dataset} does not hold a tensor of shape {shape!s:.60}")
    check_memory(f"{group} in '{archive.path}'", sum(archive[dataset].size for _, dataset, *_ in listed))
    tensors = {}
    for name, dataset, dtype, shape in listed:
        tensors[name] = tensor = torch.empty(shape, dtype=dtype)
        archive[dataset].read(0, tensor.reshape(-1).view(torch.uint8).numpy())
    return tensors
