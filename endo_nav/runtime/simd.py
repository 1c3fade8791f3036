"""An explicit SIMD vector for Numba kernels: LANE_COUNT float32 values.

LLVM maps it to the registers of any CPU. It serves kernels that the loop vectorizer handles badly:
short loops, many reductions, and gathers. Arithmetic and comparison operators work lane by lane and
accept a scalar on either side. The functions exist only inside kernels. Arrays must be
C-contiguous; an index counts elements from the array's start, and is not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Vector = Any

LANE_COUNT = 16

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTEGERS = ir.VectorType(_INT32, LANE_COUNT)


class _VectorType(types.Type):
    def __init__(self, element_type: Any) -> None:
        self.element_type = element_type
        super().__init__(f"Vector({element_type})")  # type: ignore[no-untyped-call]


@register_model(_VectorType)  # type: ignore[no-untyped-call]
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element = ir.FloatType() if vector_type == _VECTOR else ir.IntType(1)
        super().__init__(manager, vector_type, ir.VectorType(element, LANE_COUNT))  # type: ignore[no-untyped-call]


_VECTOR = _VectorType(types.float32)
_MASK = _VectorType(types.boolean)


def _convert_to_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first_lane = builder.insert_element(_FLOATS(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first_lane, _FLOATS(ir.Undefined), _INTEGERS(None))


def _make_lowering(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap build(builder, *vectors) as a Numba code generator that broadcasts scalars."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return build(builder, *(_convert_to_vector(context, builder, *pair) for pair in pairs))

    return generate_code


def _register_operator(
    function: Any, operand_type: _VectorType, result_type: _VectorType, build: Callable[..., Any]
) -> None:
    def get_result_type(first: Any, second: Any) -> _VectorType | None:
        return result_type if operand_type in (first, second) else None

    type_callable(function)(lambda _: get_result_type)  # type: ignore[no-untyped-call]
    for other_type in (operand_type, types.Number):
        lower_builtin(function, operand_type, other_type)(_make_lowering(build))
    lower_builtin(function, types.Number, operand_type)(_make_lowering(build))


def _register_operators() -> None:
    for name, instruction in (
        ("add", "fadd"),
        ("sub", "fsub"),
        ("mul", "fmul"),
        ("truediv", "fdiv"),
    ):
        for prefix in ("", "i"):
            build = getattr(ir.IRBuilder, instruction)
            _register_operator(getattr(operator, prefix + name), _VECTOR, _VECTOR, build)
    for function, symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
        _register_operator(
            function,
            _VECTOR,
            _MASK,
            lambda builder, a, b, symbol=symbol: builder.fcmp_ordered(symbol, a, b),
        )
    _register_operator(operator.and_, _MASK, _MASK, ir.IRBuilder.and_)
    _register_operator(operator.or_, _MASK, _MASK, ir.IRBuilder.or_)


_register_operators()


def _call_llvm_intrinsic(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    full_name = f"llvm.{name}.v{LANE_COUNT}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)  # type: ignore[no-untyped-call]
    return builder.call(function, values, fastmath=("reassoc", "nsz", "afn"))


def _get_element_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return the address of array[index], which are the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(array.data, [index])


def _define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(definition)  # type: ignore[no-untyped-call, no-any-return]


@_define_intrinsic
def broadcast_scalar(_context: Any, value: Any) -> Any:
    """Return a vector with value in every lane."""
    return _VECTOR(value), _make_lowering(lambda _, vector: vector)


@_define_intrinsic
def select_lanes(_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose in each lane by mask, the result of a comparison."""
    return _VECTOR(mask, if_true, if_false), _make_lowering(ir.IRBuilder.select)


def _define_lane_function(llvm_name: str) -> Callable[..., Any]:
    def define_function(_context: Any, vector: Any) -> Any:
        return _VECTOR(vector), _make_lowering(
            lambda builder, value: _call_llvm_intrinsic(builder, llvm_name, _FLOATS, value)
        )

    return _define_intrinsic(define_function)


compute_square_roots = _define_lane_function("sqrt")
compute_magnitudes = _define_lane_function("fabs")
round_down = _define_lane_function("floor")


@_define_intrinsic
def sum_lanes(_context: Any, vector: Any) -> Any:
    """Return the float32 sum of the lanes."""
    zero = ir.FloatType()(0)
    return types.float32(vector), _make_lowering(
        lambda builder, value: _call_llvm_intrinsic(
            builder, "vector.reduce.fadd", zero.type, zero, value
        )
    )


@_define_intrinsic
def load_vector(_context: Any, array: Any, index: Any) -> Any:
    """Return the LANE_COUNT elements from index on. array holds float32 or integers."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_element_pointer(context, builder, signature, values)
        stored_type = ir.VectorType(context.get_data_type(array.dtype), LANE_COUNT)
        vector = builder.load(builder.bitcast(pointer, stored_type.as_pointer()), align=1)
        if array.dtype == types.float32:
            return vector
        return (builder.sitofp if array.dtype.signed else builder.uitofp)(vector, _FLOATS)

    return (_VECTOR(array, index), generate_code) if array.is_c_contig else None


@_define_intrinsic
def store_vector(_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write vector from index on. array holds float32, or int32 to which values are truncated."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_element_pointer(context, builder, signature, values)
        value = values[2] if array.dtype == types.float32 else builder.fptosi(values[2], _INTEGERS)
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    is_supported = array.is_c_contig and array.dtype in (types.float32, types.int32)
    return (types.none(array, index, vector), generate_code) if is_supported else None


@_define_intrinsic
def prefetch_element(_context: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line at index. An index outside array is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        element = _get_element_pointer(context, builder, signature, values)
        # For reading, with high locality, into the data cache.
        arguments = [builder.bitcast(element, cgutils.voidptr_t), _INT32(0), _INT32(3), _INT32(1)]
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch.p0", (), function_type), arguments
        )

    return types.none(array, index), generate_code


@_define_intrinsic
def gather_byte_pairs(_context: Any, array: Any, offset: Any, indices: Any, start: Any) -> Any:
    """Return the vectors array[offset + i] and array[offset + i + 1] of an int8 array.

    i runs over the LANE_COUNT int32 indices from start on.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = _get_element_pointer(context, builder, signature, values)
        index_signature = types.none(*signature.args[2:])
        first_index = _get_element_pointer(context, builder, index_signature, values[2:])
        pair_type = ir.IntType(16)
        pairs = ir.VectorType(pair_type, LANE_COUNT)(ir.Undefined)
        for lane in map(_INT32, range(LANE_COUNT)):
            pointer = builder.gep(data, [builder.load(builder.gep(first_index, [lane]))])
            pair = builder.load(builder.bitcast(pointer, pair_type.as_pointer()), align=1)
            pairs = builder.insert_element(pairs, pair, lane)
        words = builder.sext(pairs, _INTEGERS)  # Little-endian: the first byte is the low one.
        first = builder.ashr(builder.shl(words, _INTEGERS(24)), _INTEGERS(24))
        second = builder.ashr(words, _INTEGERS(8))
        vectors = [builder.sitofp(value, _FLOATS) for value in (first, second)]
        return context.make_tuple(builder, signature.return_type, vectors)

    is_supported = array.is_c_contig and (array.dtype, indices.dtype) == (types.int8, types.int32)
    signature = types.UniTuple(_VECTOR, 2)(array, offset, indices, start)  # type: ignore[no-untyped-call]
    return (signature, generate_code) if is_supported else None
