"""Makes torch.distributed ready for the learners."""

import os
import socket

import torch
import torch.distributed as distributed
from mpi4py import MPI

from conduit_hpc.planning.plan import Seat


def start(seat: Seat, comm: MPI.Intracomm) -> None:
    """Collective among learners. On one machine, nothing listens beyond the loopback interface."""
    hosts = comm.allgather(socket.gethostname())
    is_local = len(set(hosts)) == 1
    if is_local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    host, port, descriptor = "127.0.0.1" if is_local else hosts[0], None, None
    if comm.rank == 0:
        listener = socket.create_server((host if is_local else "", 0), backlog=comm.size)
        port, descriptor = listener.getsockname()[1], listener.detach()
    store = distributed.TCPStore(
        host, comm.bcast(port), comm.size, comm.rank == 0, master_listen_fd=descriptor
    )

    # NCCL refuses two ranks on one GPU. Gloo takes GPU tensors too, through the host.
    gpu = None if seat.gpu is None else str(torch.cuda.get_device_properties(seat.gpu).uuid)
    gpus = set(zip(hosts, comm.allgather(gpu), strict=True))
    own_gpus = gpu is not None and len(gpus) == comm.size and distributed.is_nccl_available()
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if own_gpus else "gloo",
        store=store,
        rank=comm.rank,
        world_size=comm.size,
        device_id=torch.device(seat.device) if own_gpus else None,
    )


def stop() -> None:
    """A learner that still waits for this one in a collective then fails, and does not hang."""
    if distributed.is_initialized():
        distributed.destroy_process_group()
