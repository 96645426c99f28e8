"""A float32 SIMD vector for Numba, with loads and stores that convert 16-bit floats.

Numba's auto-vectoriser cannot keep a block of sums in registers, which the three products with `fn` need.
Only this file, `memory.py`, `threads.py` and `jit.py` use Numba's and LLVM's low-level interfaces.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature
from numba.extending import intrinsic, models, overload, register_model

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANES = 16 if "+avx512f" in _FEATURES else 8
REGISTERS = 32 if LANES == 16 else 16
# AVX2 has slow masked stores, and no masks for 16-bit values, so there only a row's last vector is masked.
_HAS_CHEAP_MASKS = LANES == 16
HAS_FLOAT16 = "+f16c" in _FEATURES or not _TRIPLE.startswith("x86")

# Aliases for annotations. A `Bank` is indexed like a list of vectors. An `Edge` is the length of the last axis,
# or None where that is a multiple of LANES, which compiles the masks away.
Vector = Any
Bank = Any
Array = np.ndarray[Any, Any]
Edge = int | None

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_INT32S = ir.VectorType(ir.IntType(32), LANES)
_INT16S = ir.VectorType(ir.IntType(16), LANES)


class _VectorType(types.Type):
    """Numba finds a type's layout by its class."""


_vector = _VectorType("mhc_vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def primitive(definition: Callable[..., Any]) -> Any:
    """Decorates a function for compiled code, defined by its signature and the LLVM instructions to emit."""
    return intrinsic(definition)


def _call(builder: ir.IRBuilder, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _broadcast(builder: ir.IRBuilder, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, ir.IntType(32)(0)), empty, _INT32S(None))


def _as_vectors(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> list[Any]:
    return [
        value if kind == _vector else _broadcast(builder, context.cast(builder, value, kind, types.float32))
        for value, kind in zip(args, signature.args, strict=True)
    ]


def _address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> Any:
    """Returns the address of `array[index]`, for a primitive whose arguments begin with these two."""
    array_type, index_type = signature.args[:2]
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
    ]
    array = context.make_array(array_type)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, array_type, array, index)


def _access(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
    whole: Callable[[], object],
    masked: Callable[[Any], object],
) -> None:
    """Emits the access to a whole vector at `array[index]`, or that to the lanes before `edge`, given their mask."""
    if signature.args[2] == types.none:
        whole()
        return
    left = builder.sub(args[2], cgutils.unpack_tuple(builder, args[1])[-1])
    if _HAS_CHEAP_MASKS:
        masked(_first_lanes(builder, left))
        return
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (is_whole, is_partial):
        with is_whole:
            whole()
        with is_partial:
            masked(_first_lanes(builder, left))


def _first_lanes(builder: ir.IRBuilder, count: Any) -> Any:
    limit = _broadcast(builder, builder.trunc(count, ir.IntType(32)))
    return builder.icmp_signed("<", _INT32S(list(range(LANES))), limit)


def _widen(builder: ir.IRBuilder, stored: Any, dtype: Any) -> Any:
    """Converts a vector to float32. uint16 holds bfloat16, and int16 holds float16."""
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, _INT32S), _INT32S(16)), _FLOATS)
    return builder.fpext(builder.bitcast(stored, _HALVES), _FLOATS) if dtype == types.int16 else stored


def _narrow(builder: ir.IRBuilder, value: Any, dtype: Any) -> Any:
    if dtype == types.uint16:
        # Round to nearest even. NaN is handled separately, since the carry would turn one with a full mantissa into
        # zero.
        bits = builder.bitcast(value, _INT32S)
        odd = builder.and_(builder.lshr(bits, _INT32S(16)), _INT32S(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _INT32S(0x7FFF)), odd), _INT32S(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _INT32S(0x7FC0), rounded), _INT16S)
    return builder.bitcast(builder.fptrunc(value, _HALVES), _INT16S) if dtype == types.int16 else value


def _stored_as(dtype: Any) -> tuple[Any, str]:
    return (_FLOATS, f"v{LANES}f32") if dtype == types.float32 else (_INT16S, f"v{LANES}i16")


@primitive
def load(_: object, array: Any, index: Any, edge: Any) -> Any:
    """Loads LANES values along the last axis, from `array[index]` on. Those past `edge` are zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        kind, suffix = _stored_as(array.dtype)
        address = builder.bitcast(_address(context, builder, signature, args), kind.as_pointer())
        result = cgutils.alloca_once(builder, kind)

        def masked(mask: Any) -> None:
            loaded = _call(builder, f"llvm.masked.load.{suffix}.p0", kind, address, ir.IntType(32)(1), mask, kind(None))
            builder.store(loaded, result)

        def whole() -> None:
            builder.store(builder.load(address, align=1, typ=kind), result)

        _access(context, builder, signature, args, whole, masked)
        return _widen(builder, builder.load(result), array.dtype)

    return _vector(array, index, edge), emit


@primitive
def store(_: object, array: Any, index: Any, edge: Any, value: Any) -> Any:
    """Stores a vector, as the inverse of `load`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        kind, suffix = _stored_as(array.dtype)
        address = builder.bitcast(_address(context, builder, signature, args), kind.as_pointer())
        stored = _narrow(builder, args[3], array.dtype)

        def masked(mask: Any) -> None:
            _call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), stored, address, ir.IntType(32)(1), mask)

        _access(context, builder, signature, args, lambda: builder.store(stored, address, align=1), masked)

    return types.none(array, index, edge, value), emit


@primitive
def rounded_for(_: object, array: Any, value: Any) -> Any:
    """Returns the value as it would be after a store to the array and a load."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return _widen(builder, _narrow(builder, args[1], array.dtype), array.dtype)

    return _vector(array, value), emit


@primitive
def zero_bank(_: object, count: Any) -> Any:
    """Returns `count` zero vectors on the stack, at most 64. Where loops over them unroll, they stay in registers."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        bank = cgutils.alloca_once(builder, ir.ArrayType(_FLOATS, 64))
        cgutils.memset(builder, bank, builder.mul(args[0], args[0].type(LANES * 4)), 0)
        return builder.bitcast(bank, _FLOATS.as_pointer())

    return types.CPointer(_vector)(types.intp), emit


@primitive
def stack_bank(_: object, count: Any) -> Any:
    """Returns uninitialised room for `count` vectors on the stack. Each call takes more, so keep it outside loops."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.alloca(_FLOATS, args[0])

    return types.CPointer(_vector)(types.intp), emit


@primitive
def spread(_: object, array: Any, index: Any) -> Any:
    """Returns `array[index]` in every lane. Unlike Numba's indexing, it spends nothing on negative indices."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return _broadcast(builder, builder.load(_address(context, builder, signature, args)))

    return _vector(array, index), emit


@primitive
def prefetch(_: object, array: Any, index: Any) -> Any:
    """Starts fetching `array[index]`, which may lie outside the array, into the second-level cache."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        read, second_level, data = map(ir.IntType(32), (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data)

    return types.none(array, index), emit


@primitive
def splat(_: object, scalar: Any) -> Any:
    """Returns the scalar in every lane."""
    return _vector(scalar), lambda *call: _as_vectors(*call)[0]


def _across_lanes(operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Returns a function that combines a vector's lanes, pairwise, into a scalar."""

    def define(_: object, value: Any) -> Any:
        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            left = args[0]
            while half := left.type.count // 2:
                picks = [ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half)]
                left = operation(builder, *(builder.shuffle_vector(left, left, pick) for pick in picks))
            return builder.extract_element(left, ir.IntType(32)(0))

        return types.float32(value), emit

    return primitive(define)


def _greater(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


total = _across_lanes(lambda builder, left, right: builder.fadd(left, right))
largest = _across_lanes(_greater)


@primitive
def padded_with(_: object, value: Any, count: Any, padding: Any) -> Any:
    """Returns the first `count` lanes of `value`, and `padding` in any others."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.select(_first_lanes(builder, args[1]), args[0], _broadcast(builder, args[2]))

    return _vector(value, types.intp, types.float32), emit


@primitive
def totals(_: object, bank: Any, first: Any) -> Any:
    """Lane k gets the sum of the lanes of `bank[first + k]`, in far fewer steps than LANES calls of `total` take."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        start = builder.gep(args[0], [args[1]])
        sums = [builder.load(builder.gep(start, [ir.IntType(32)(k)])) for k in range(LANES)]
        picks = [_INT32S(list(range(parity, 2 * LANES, 2))) for parity in (0, 1)]
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [builder.fadd(*(builder.shuffle_vector(*pair, pick) for pick in picks)) for pair in pairs]
        return sums[0]

    return _vector(bank, types.intp), emit


@primitive
def square_root(_: object, value: Any) -> Any:
    return _vector(value), lambda context, builder, signature, args: _call(
        builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, args[0]
    )


def _lanewise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Returns a function of two vectors, or of a vector and a scalar."""

    def define(_: object, left: Any, right: Any) -> Any:
        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            return operation(builder, *_as_vectors(context, builder, signature, args))

        return _vector(left, right), emit

    return primitive(define)


def _define_operator(instruction: str, *functions: Callable[[Any, Any], Any]) -> None:
    # "contract" allows fused multiply-adds. The other fast-math flags are off, so NaN and infinity propagate.
    apply = _lanewise(lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"]))

    def resolve(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if _vector in (left, right) else None

    for function in functions:
        overload(function, strict=False)(resolve)


def _ldexp(builder: ir.IRBuilder, value: Any, exponent: Any) -> Any:
    biased = builder.add(builder.fptosi(exponent, _INT32S), _INT32S(127))
    return builder.fmul(value, builder.bitcast(builder.shl(biased, _INT32S(23)), _FLOATS))


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)

# `maximum` and `minimum` return their second argument where either argument is NaN.
maximum = _lanewise(_greater)
minimum = _lanewise(lambda builder, left, right: builder.select(builder.fcmp_ordered("<", left, right), left, right))
# This returns 1 in the lanes where its arguments are equal, and 0 elsewhere.
equal = _lanewise(lambda builder, left, right: builder.uitofp(builder.fcmp_ordered("==", left, right), _FLOATS))
# value * 2^exponent, for whole exponents from -127 (which gives zero) to 127.
ldexp = _lanewise(_ldexp)
