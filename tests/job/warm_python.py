"""A stand-in for `python` that has already imported torch and the kernels, which takes each rank 2 s.

One server imports them. The stand-in sends it its arguments, environment and open files, has it fork, and
mirrors that fork's signals and end. The fork starts MPI itself, so it is a real rank. Its parent is not the
launcher, however, so tests of starting, dying and leaving use the real `python`.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
LIBRARIES = [
    "gymnasium",
    "h5py",
    "hypothesis",
    "pytest",
    "rich.table",
    "scipy.optimize",
    "scipy.stats",
    "torch._dynamo",
]
OURS = [
    "config",
    "observe.meter",
    "observe.tally",
    "plane.history",
    "plane.quotas",
    "planning.placer",
    "table.table",
]


def start(folder, env):
    """Starts the server, which ends with this process, and returns the stand-in's path."""
    import shlex
    import subprocess

    address, python = folder / "socket", folder / "python"
    command = shlex.join([sys.executable, "-IS", __file__, "stand_in", str(address)])
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen(64)
        command = [sys.executable, "-u", __file__, "serve", python]
        start.server = subprocess.Popen(command, env=env, stdin=listener, start_new_session=True)
    return python


def stand_in(address, *arguments):
    if arguments[0] == "-IS":
        os.execv(sys.executable, [sys.executable, *arguments])
    files = [
        file for file in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{file}")
    ]
    request = arguments, dict(os.environ), os.getcwd(), os.sched_getaffinity(0), files
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps(request)], files)
    for file in set(files) - {0, 1, 2}:
        os.close(file)
    for number in FORWARDED:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    if (status := int(server.recv(16))) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(python):
    import gc
    import importlib

    from conduit_hpc.plane.signals import die_with_parent

    die_with_parent()
    gc.disable()
    for module in LIBRARIES + [f"conduit_hpc.{name}" for name in OURS]:
        importlib.import_module(module)
    assert "mpi4py.MPI" not in sys.modules
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=0)
    while True:
        client, _ = listener.accept()
        if not os.fork():
            break
        client.close()
    listener.detach()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, received, *_ = socket.recv_fds(client, 2**20, 200)
    if fork := os.fork():
        _attend(fork, client, received)
    client.close()
    sys.executable = python
    try:
        _become(received, *marshal.loads(request))
    except SystemExit as leaving:
        if leaving.code:
            raise
    _leave()


def _leave():
    """As a Python that succeeds does, but without taking torch's modules apart, which takes 0.4 s."""
    import atexit
    import ctypes
    import threading

    threading._shutdown()
    atexit._run_exitfuncs()
    if mpi := sys.modules.get("mpi4py.MPI"):
        mpi.Finalize()
    ctypes.PyDLL(None).exit(0)  # MPICH takes leave of its launcher in one of C's exit handlers.


def _attend(fork, client, files):
    import threading

    def forward_signals():
        with contextlib.suppress(ProcessLookupError):
            while number := client.recv(1):
                os.kill(fork, number[0])
            os.kill(fork, signal.SIGKILL)

    for file in files:
        os.close(file)
    threading.Thread(target=forward_signals, daemon=True).start()
    with contextlib.suppress(OSError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def _become(received, arguments, environment, folder, cores, files):
    import fcntl
    import runpy
    import types

    import numpy
    import torch

    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(files + received) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(aside, files, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    numpy.random.seed()
    torch.default_generator.seed()
    sys.path[0] = folder
    match arguments[arguments[0] == "-u" :]:
        case "-m", module, *rest:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case "-c", source, *rest:
            sys.argv = ["-c", *rest]
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            exec(source, vars(main))
        case script, *rest:
            sys.argv, sys.path[0] = [script, *rest], os.path.dirname(os.path.abspath(script))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    {"serve": serve, "stand_in": stand_in}[sys.argv[1]](*sys.argv[2:])
