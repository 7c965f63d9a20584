"""Text for people: escaping, and writes to stderr that cannot fail."""

import os
import sys
from contextlib import suppress

TERMINAL_VARIABLE = "CONDUIT_TERMINAL_COLUMNS"  # A rank's output is a pipe, so the launcher passes this on.


def escape_text(text: str) -> str:
    """Replace newlines, escape characters and whatever else is not printable by its escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def write_stderr(text: str) -> None:
    """Bypass `sys.stderr`, whose buffer and lock would fail or block the exit after an error."""
    if sys.__stderr__ is None:  # Descriptor 2 was closed at startup, so it may now be any other file.
        return
    remaining = text.encode(sys.__stderr__.encoding, "backslashreplace")
    with suppress(OSError):
        while remaining:
            remaining = remaining[os.write(2, remaining) :]


def format_message(message: str) -> str:
    return f"conduit: {escape_text(message)}\n"


def print_message(message: str) -> None:
    write_stderr(format_message(message))
