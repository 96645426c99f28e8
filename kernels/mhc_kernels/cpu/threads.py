"""Runs the parts of a kernel side by side, on torch's own OpenMP threads.

A second pool would compete with torch's workers, which spin between operations. Numba's pools also abort after a
fork (OpenMP) or when two threads call at once (workqueue). The workers never enter Python: handing its lock from one
to the next takes longer than a small kernel does.
"""

import ctypes
import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature

from .jit import address_of_build, kernel
from .simd import Array, primitive

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _find_openmp() -> int | None:
    """Returns the address of the entry point of the OpenMP runtime that torch links, or None if it exports none."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if start is None else ctypes.cast(start, ctypes.c_void_p).value


_start_team = _find_openmp()


def run_parts(work: Any, count: int, parts: int, by_part: Mapping[str, Array] | None = None, **shared: object) -> None:
    """Cuts `range(count)` into even parts, and calls the kernel `work(start, stop, ...)` on each.

    It gets all of `shared`, and its part's row of each array in `by_part`, by name.
    """
    by_part, first = by_part or {}, shared.copy()
    for name, array in by_part.items():
        first[name] = array[0]
    if parts == 1:
        work(0, count, **first)
    elif _start_team is None:

        def run(part: int) -> None:
            own = {name: array[part] for name, array in by_part.items()}
            work(count * part // parts, count * (part + 1) // parts, **shared, **own)

        with ThreadPoolExecutor(parts) as pool:
            list(pool.map(run, range(parts)))
    else:
        names = _names_after_the_range(work)
        arguments = tuple([first[name] for name in names])
        row_bytes = tuple([by_part[name].strides[0] if name in by_part else 0 for name in names])
        job = address_of_build(work, (0, count, *arguments)), count, parts, arguments, row_bytes
        # Always ask for all the threads: libgomp terminates any that a smaller team leaves out.
        if (finished := _run_on_team(_start_team, torch.get_num_threads(), job)) != parts:
            raise RuntimeError(f"The CPU kernel {work.__name__} failed on {parts - finished} of its {parts} parts.")


@cache
def _names_after_the_range(work: Any) -> list[str]:
    return list(inspect.signature(work.py_func).parameters)[2:]


@kernel
def _run_on_team(start_team: int, threads: int, job: tuple[Any, ...]) -> int:
    finished: int = _start_workers(start_team, threads, job)
    return finished


@primitive
def _start_workers(_: object, start_team: Any, threads: Any, job: Any) -> Any:
    """Calls `GOMP_parallel(worker, shared, threads, 0)`, and gives the number of parts that were finished."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        taken, finished = (cgutils.alloca_once_value(builder, _INT64(0)) for _ in range(2))
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [args[2], taken, finished]))
        worker = _define_worker(context, builder.module, shared.type, job)
        start_type = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, _INT32, _INT32])
        start = builder.inttoptr(args[0], start_type.as_pointer())
        builder.call(start, [worker, shared, builder.trunc(args[1], _INT32), _INT32(0)])
        return builder.load(finished)

    return types.int64(start_team, threads, job), emit


def _define_worker(context: Any, module: ir.Module, shared_type: Any, job_type: Any) -> Any:
    """The worker takes parts until none is left, since OpenMP may start fewer threads than it is asked for."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_type]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder, loop = ir.IRBuilder(worker.append_basic_block()), worker.append_basic_block()
    job, taken, finished = cgutils.unpack_tuple(builder, builder.load(worker.args[0]))
    address, count, parts, first, row_bytes = cgutils.unpack_tuple(builder, job)
    builder.branch(loop)

    builder.position_at_end(loop)
    part = builder.atomic_rmw("add", taken, _INT64(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", part, parts)):
        builder.ret_void()
    values = [builder.sdiv(builder.mul(count, edge), parts) for edge in (part, builder.add(part, _INT64(1)))]
    kinds = list(job_type[3])
    for index, kind in enumerate(kinds):
        value = builder.extract_value(first, index)
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            offset = builder.mul(part, builder.extract_value(row_bytes, index))
            array.data = cgutils.pointer_add(builder, array.data, offset)
            value = array._getvalue()
        values.append(value)

    kinds = [types.int64, types.int64, *kinds]
    work = builder.inttoptr(address, context.call_conv.get_function_type(types.none, kinds).as_pointer())
    status, _ = context.call_conv.call_function(builder, work, types.none, kinds, values)
    builder.atomic_rmw("add", finished, builder.zext(status.is_ok, _INT64), "monotonic")
    builder.branch(loop)
    return worker
