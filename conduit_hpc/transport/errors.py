"""The error of an owner that finds a client's channel inconsistent."""


class CorruptChannelError(RuntimeError):
    def __init__(self, observation: str) -> None:
        super().__init__(
            f"a client's shared memory is inconsistent: {observation}. "
            "More than one process has written to it, such as a client and its forked child"
        )
