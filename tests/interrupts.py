"""Raises an exception at a chosen point of a call, as a signal handler would.

An event is the entry into a function, the start of a line or a return, in the package or in `threading`.
"""

import os
import sys
import threading
from contextlib import contextmanager
from importlib.util import find_spec

TRACED_PATHS = (os.path.dirname(find_spec("conduit_hpc").origin) + os.sep, threading.__file__)


class Interrupt(KeyboardInterrupt):
    pass


class Tracer:
    def __init__(self, event_index, error_type):
        self.event_count = 0
        self.location = None  # where it raised
        self._event_index = event_index
        self._error_type = error_type

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(TRACED_PATHS):
            return None
        if event != "exception":
            self.event_count += 1
            if self.event_count - 1 == self._event_index:
                self.location = f"{frame.f_code.co_filename}:{frame.f_lineno} ({event})"
                raise self._error_type(self.location)  # Python then stops tracing.
        return self


@contextmanager
def interrupt_at(event_index, error_type=Interrupt):
    """Raise `error_type` at this event of the block, and catch it. `tracer.location` tells if it did."""
    tracer, previous_tracer = Tracer(event_index, error_type), sys.gettrace()
    try:
        sys.settrace(tracer)
        yield tracer
    except error_type:
        if tracer.location is None:
            raise
    finally:
        sys.settrace(previous_tracer)


def count_events(call):
    with interrupt_at(None) as tracer:
        call()
    return tracer.event_count
