"""The memory fence that a sequence-number check needs."""

from conduit_hpc.memory import native


@native.kernel("void()")
def _fence() -> None:
    native.fence()


# An acquire load does not order the loads before it, nor a release store the stores after it.
fence_memory = native.direct(_fence)
