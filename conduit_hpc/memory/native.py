"""Machine operations on raw addresses, for Numba kernels."""

import platform
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from conduit_hpc.compiling import compile_function

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POINTER = _I8.as_pointer()
_SOURCES = sorted(
    path for part in ("memory", "table") for path in Path(__file__).parents[1].glob(f"{part}/*.py")
)
_STAMP = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)))


def stamped(function: Any) -> Any:
    """Names its cache after all that it can inline. Numba itself notices changes to its own file only."""
    function.__qualname__ += f"_{_STAMP:08x}"
    return function


def kernel(signature: str, *, nogil: bool = False) -> Callable[[Any], Any]:
    """Compiles one fixed signature: ranks that add different ones to a shared cache corrupt it."""
    decorator = partial(numba.njit, signature, nogil=nogil, error_model="numpy")
    return lambda function: compile_function(decorator, stamped(function))


def c_callback(signature: str) -> Callable[[Any], Any]:
    """Like `kernel`, for a function that C code calls by its address."""
    decorator = partial(numba.cfunc, signature, error_model="numpy")
    return lambda function: compile_function(decorator, stamped(function))


def direct(function: Any) -> Callable[..., Any]:
    """A kernel without the dispatch on types that takes half of a short call's time. Nothing checks them."""
    return function.get_overload(function.signatures[0])


inline = numba.njit(inline="always", error_model="numpy")


def _operation(arity: int, result: Any = types.void) -> Callable[[Any], Any]:
    """Makes `emit(builder, *int64 operands)` callable from kernels, as `operation(*operands)`."""

    def define(emit: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, operands[0]))
            return context.get_dummy_value() if value is None else value

        def declare(context: Any, *operands: Any) -> Any:
            return result(types.StarArgTuple([types.int64] * arity)), generate

        declare.__name__ = emit.__name__
        return intrinsic(declare)

    return define


def _at(builder: Any, address: Any, kind: Any = _I64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@_operation(1, types.voidptr)
def pointer(builder: Any, address: Any) -> Any:
    return _at(builder, address, _I8)


@_operation(1, types.int64)
def load(builder: Any, address: Any) -> Any:
    return builder.load(_at(builder, address), align=1)


@_operation(1, types.int64)
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_at(builder, address), "acquire", 8)


@_operation(2)
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _at(builder, address), "release", 8)


@_operation(2, types.int64)
def fetch_add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", _at(builder, address), value, "acq_rel")


@_operation(0)
def fence(builder: Any) -> None:
    """Orders streamed stores too, which a release does not."""
    if platform.machine() == "x86_64":  # where LLVM's own fence is a mere locked instruction
        signature = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.sse.sfence"), [])
    else:
        builder.fence("seq_cst")


@_operation(1)
def prefetch(builder: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [_at(builder, address, _I8), _I32(0), _I32(3), _I32(1)])


@_operation(3)
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    """memcpy. A constant size becomes a few moves."""
    cgutils.raw_memcpy(builder, _at(builder, target, _I8), _at(builder, source, _I8), size, 1)


@_operation(2)
def zero(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, _at(builder, target, _I8), size, 0)


@_operation(2)
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copies 64 bytes to an aligned target past the caches, so the target is never read."""
    line = ir.VectorType(_I64, 8)
    value = builder.load(_at(builder, source, line), align=1)
    store = builder.store(value, _at(builder, target, line), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_operation(3, types.int32)
def call(builder: Any, function: Any, first: Any, second: Any) -> Any:
    """The C function at an address, of two words."""
    return builder.call(_at(builder, function, ir.FunctionType(_I32, [_I64, _I64])), [first, second])


def c_function(name: str, arity: int, result: Any = types.int32) -> Any:
    """A C function of words and pointers that this process has loaded."""

    def emit(builder: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(result.bitwidth), [_I64] * arity)
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)

    emit.__name__ = name
    return _operation(arity, result)(emit)


pthread_create = c_function("pthread_create", 4)
sched_yield = c_function("sched_yield", 0)
sem_post = c_function("sem_post", 1)
sem_wait = c_function("sem_wait", 1)
