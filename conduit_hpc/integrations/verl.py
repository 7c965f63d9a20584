"""A TransferQueue storage backend on a keyed table. verl imports it as a plug-in, which registers it."""

import asyncio
import pickle
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict
from transfer_queue.metadata import extract_field_schema
from transfer_queue.storage.bootstrap.provider import StorageBootstrapProvider
from transfer_queue.storage.managers.base import StorageManager, StorageManagerFactory

import conduit_hpc as conduit
from conduit_hpc.serving import Address

NAME, TABLE = "Conduit", "samples"


@StorageBootstrapProvider.register_provider(NAME)
def start_owners(config: Any) -> Address:
    """TransferQueue runs it once, and hands the config with the address to every client."""
    given = dict(config.backend.get(NAME) or {})
    if unknown := given.keys() - {"output", "seats", "memory", "address"}:
        raise ValueError(
            f"backend.{NAME} has the unknown key '{min(unknown)}': it takes seats, memory and output"
        )
    job = {"output": given.get("output", "runs/verl"), "learners": {"device": "cpu"}}
    job |= {"actors": {"count": given.get("seats", 64)}, "keyed": {TABLE: {"memory": given.get("memory")}}}
    address = Address(**given["address"]) if given.get("address") else conduit.serve(job)
    config.backend[NAME] = given | {"address": vars(address)}
    return address


def _cells(column: Any) -> Any:
    """Objects are pickled, as TransferQueue itself does, and so are tensors that differ in a later axis."""
    if isinstance(column, torch.Tensor) and (
        not column.is_nested or (column.layout == torch.jagged and not isinstance(column.shape[1], int))
    ):
        return column
    cells = column.tolist() if hasattr(column, "tolist") and not torch.is_tensor(column) else column.unbind(0)
    return [pickle.dumps(cell.clone() if torch.is_tensor(cell) else cell) for cell in cells]


def _column(cells: Any) -> Any:
    """As TransferQueue's own storage gives it: any tensors with an axis are nested."""
    if isinstance(cells, torch.Tensor):
        is_final = cells.is_nested or cells.ndim == 1
        return cells if is_final else torch.nested.as_nested_tensor(cells, layout=torch.jagged)
    cells = [pickle.loads(cell) if isinstance(cell, bytes) else cell for cell in cells]
    if not all(map(torch.is_tensor, cells)) or len({(cell.ndim, cell.dtype) for cell in cells}) > 1:
        return NonTensorStack(*cells)
    if not cells[0].ndim:
        return torch.stack(cells)
    varying = sum(len(set(axis)) > 1 for axis in zip(*(cell.shape for cell in cells), strict=True))
    return torch.nested.as_nested_tensor(cells, layout=torch.jagged if varying <= 1 else torch.strided)


def _schema(data: TensorDict) -> dict[str, Any]:
    """What `extract_field_schema` finds, without making a tensor of each row of a jagged column."""
    jagged = {
        name: column
        for name, column in data.items()
        if getattr(column, "is_nested", False) and _cells(column) is column
    }
    schema = extract_field_schema(data.exclude(*jagged))
    for name, column in jagged.items():
        lengths = column.offsets().diff() if column.lengths() is None else column.lengths()
        inner = tuple(column.shape[2:])
        shapes = [(length, *inner) for length in lengths.tolist()]
        schema[name] = {"dtype": column.dtype, "shape": torch.Size(shapes[0]), "is_nested": True}
        schema[name] |= {"is_non_tensor": False, "per_sample_shapes": shapes}
    return schema


@StorageManagerFactory.register(NAME)
class Manager(StorageManager):
    def __init__(self, controller_info: Any, config: Any) -> None:
        super().__init__(controller_info, config)
        address = Address(config["address"]["token"], dict(config["address"]["files"]))
        self._table = conduit.connect(address, "actor").keyed(TABLE)

    async def put_data(self, data: TensorDict, metadata: Any, data_parser: Any = None) -> None:
        if data_parser is not None:
            raise NotImplementedError(f"the {NAME} backend takes no data_parser")
        if metadata.size:
            columns = {name: _cells(column) for name, column in data.items()}
            await asyncio.to_thread(self._table.put, metadata.global_indexes, columns)
            await self.notify_data_update(metadata.partition_ids[0], metadata.global_indexes, _schema(data))

    async def get_data(self, metadata: Any) -> TensorDict:
        columns = await asyncio.to_thread(self._table.get, metadata.global_indexes, metadata.field_names)
        return TensorDict(
            {name: _column(cells) for name, cells in columns.items() if metadata.size}, metadata.size
        )

    async def clear_data(self, metadata: Any) -> None:
        await asyncio.to_thread(self._table.clear, metadata.global_indexes)
