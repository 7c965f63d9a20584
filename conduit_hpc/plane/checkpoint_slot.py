"""The shared memory through which one learner requests checkpoints from its owner."""

from collections.abc import Mapping, Sequence

import torch

from conduit_hpc.transport.noticeboard import Noticeboard
from conduit_hpc.transport.tensor_block import write_tensors


class CheckpointSlot:
    """The learner writes `request`, which is its state. The owner writes `response`, with the same version.

    A response is empty, or an error message. A learner that was interrupted may replace a pending request.
    It withdraws the version first, so an owner that is copying the state detects that, and saves nothing.
    """

    def __init__(self, paths: Sequence[str] | None = None) -> None:
        self.request, self.response = (Noticeboard(path) for path in paths or (None, None))
        self.paths = [self.request.path, self.response.path]

    def is_pending(self) -> bool:
        return self.request.version.get() > self.response.version.get()

    def submit_state(self, tensors: Mapping[str, torch.Tensor]) -> None:
        version = self.request.withdraw_version()
        write_tensors(tensors, self.request.begin_write)
        self.request.commit_write(version)

    def get_error_message(self) -> str:
        return self.response.read()[1].tobytes().decode()
