"""Vectors of eight numbers for compiled kernels.

LLVM vectorizes only simple loops, and runs short ones mostly in their scalar remainder. These
functions state the vector operations instead, in LLVM's portable vector type. Vectors support
``+ - * /``, ``<`` and ``>``, with each other and with scalars. The Python body of each function
defines its result, and runs if compilation is disabled. No index is bounds-checked.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import product
from math import factorial, log
from typing import Any, Final

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from stellarlsu.numerics import Array

LANES: Final = 8

type Vector = Any


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"{dtype}x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, LANES))


class _Emitter:
    """The LLVM builder of one call, with its arguments and their numba types."""

    def __init__(self, context: Any, builder: Any, call: Any, values: Sequence[Any]) -> None:
        self.context, self.builder, self.types, self.values = context, builder, call.args, values

    def get_vector(self, position: int) -> Any:
        """Return an argument, with a scalar repeated in the precision of the other arguments."""
        value, value_type = self.values[position], self.types[position]
        if isinstance(value_type, _VectorType):
            return value
        dtype = _infer_vector(*self.types).dtype
        scalar = self.context.cast(self.builder, value, value_type, dtype)
        vector = ir.Constant(ir.VectorType(scalar.type, LANES), None)
        return self.permute(self.builder.insert_element(vector, scalar, _INT32(0)), [0] * LANES)

    def permute(self, vector: Any, lanes: Sequence[int]) -> Any:
        """Return the given lanes of a vector."""
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(lanes))

    def get_pointer(self, ndim: int) -> Any:
        """Return a vector pointer to the array element that the first arguments index."""
        context, builder = self.context, self.builder
        array = context.make_array(self.types[0])(context, builder, self.values[0])
        index = [
            context.cast(builder, self.values[axis], self.types[axis], types.intp)
            for axis in range(1, 1 + ndim)
        ]
        pointer = cgutils.get_item_pointer(context, builder, self.types[0], array, index)
        element = context.get_data_type(self.types[0].dtype)
        return builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer())

    def call_intrinsic(self, name: str, vector: Any) -> Any:
        """Apply one of LLVM's elementwise functions."""
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(vector.type, [vector.type]),
            f"llvm.{name}.v{LANES}{vector.type.element.intrinsic_name}",
        )
        return self.builder.call(function, [vector])

    def select(self, comparison: str) -> Any:
        """Return the first argument where the comparison holds, and the second elsewhere."""
        first, second = self.get_vector(0), self.get_vector(1)
        return self.builder.select(
            self.builder.fcmp_ordered(comparison, first, second), first, second
        )


_INT32, _MASK = ir.IntType(32), _VectorType(types.boolean)


def _infer_vector(*argument_types: Any) -> _VectorType:
    """Return the type of the first vector of numbers, or single precision if there is none."""
    vectors = (each for each in argument_types if isinstance(each, _VectorType) and each != _MASK)
    return next(vectors, _VectorType(types.float32))


def _register(
    function: Any,
    infer: Callable[..., Any],
    emit: Callable[[_Emitter], Any],
    patterns: Sequence[Sequence[Any]] = ((types.VarArg(types.Any),),),
) -> None:
    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            result = infer(*arguments)
            return None if result is None else signature(result, *map(types.unliteral, arguments))

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lambda *call: emit(_Emitter(*call)))


def _compile_as[F](
    emit: Callable[[_Emitter], Any], infer: Callable[..., Any] = _infer_vector
) -> Callable[[F], F]:
    def register(function: F) -> F:
        _register(function, infer, emit)
        return function

    return register


def _register_operator(function: Any, instruction: str) -> None:
    is_comparison = instruction in "<>"

    def infer(*operands: Any) -> _VectorType | None:
        if not any(isinstance(operand, _VectorType) for operand in operands):
            return None
        return _MASK if is_comparison else _infer_vector(*operands)

    def emit(call: _Emitter) -> Any:
        first, second = call.get_vector(0), call.get_vector(1)
        if is_comparison:
            return call.builder.fcmp_ordered(instruction, first, second)
        return getattr(call.builder, instruction)(first, second, flags=["contract"])

    _register(function, infer, emit, list(product([_VectorType, types.Number], repeat=2))[:-1])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, f"i{_name}"), _instruction)
_register_operator(operator.lt, "<")
_register_operator(operator.gt, ">")


def _infer_load(array: Any, *index: Any) -> _VectorType | None:
    return _VectorType(array.dtype) if array.layout == "C" else None


def _emit_load(call: _Emitter) -> Any:
    vector = call.builder.load(call.get_pointer(len(call.values) - 1), align=1)
    if call.types[0].dtype == types.boolean:
        return call.builder.icmp_unsigned("!=", vector, vector.type(None))
    return vector


@_compile_as(_emit_load, _infer_load)
def load(array: Array, *index: int) -> Vector:
    """Return eight elements along the last axis of a C-contiguous array, from ``index`` on."""
    return array[index[:-1]][index[-1] : index[-1] + LANES].copy()


def _emit_load_scalar(call: _Emitter) -> Any:
    pointer = call.get_pointer(len(call.values) - 1)
    return call.builder.load(
        call.builder.bitcast(pointer, pointer.type.pointee.element.as_pointer())
    )


@_compile_as(_emit_load_scalar, lambda array, *index: array.dtype)
def load_scalar(array: Array, *index: int) -> Any:
    """Return one number, without the test for a negative index that subscripts compile to."""
    return array[index]


def _emit_store(call: _Emitter) -> Any:
    call.builder.store(call.values[-1], call.get_pointer(len(call.values) - 2), align=1)
    return call.context.get_dummy_value()


@_compile_as(
    _emit_store, lambda array, *rest: types.none if rest[-1] == _infer_load(array) else None
)
def store(array: Array, *index_and_vector: Any) -> None:
    """Invert `load`: write the last argument at the index that precedes it."""
    *index, start, vector = index_and_vector
    array[*index, start : start + LANES] = vector


@_compile_as(lambda call: call.get_vector(0))
def broadcast(value: float) -> Vector:
    """Repeat a number in single precision."""
    return np.full(LANES, value, np.float32)


@_compile_as(lambda call: ir.VectorType(ir.FloatType(), LANES)(list(map(float, range(LANES)))))
def get_lane_indices() -> Vector:
    """Return 0 to 7 in single precision."""
    return np.arange(LANES, dtype=np.float32)


@_compile_as(lambda call: call.builder.select(*map(call.get_vector, range(3))))
def where(condition: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Select lane by lane."""
    return np.where(condition, if_true, if_false)


@_compile_as(lambda call: call.select("<"))
def minimum(first: Vector, second: Vector) -> Vector:
    """Return the smaller in each lane, or ``second`` where either is NaN."""
    return np.where(first < second, first, second)


@_compile_as(lambda call: call.select(">"))
def maximum(first: Vector, second: Vector) -> Vector:
    """Return the larger in each lane, or ``second`` where either is NaN."""
    return np.where(first > second, first, second)


@_compile_as(lambda call: call.call_intrinsic("sqrt", call.values[0]))
def sqrt(vector: Vector) -> Vector:
    """Return the square root of each lane."""
    return np.sqrt(vector)


@_compile_as(lambda call: call.call_intrinsic("fabs", call.values[0]))
def absolute(vector: Vector) -> Vector:
    """Return the magnitude of each lane."""
    return np.abs(vector)


def _emit_exp(call: _Emitter) -> Any:
    """Evaluate exp(x) = 2ⁿ exp(x − n ln 2), with a Taylor series for the second factor."""
    builder, argument = call.builder, call.values[0]
    constant, integer, fused = argument.type, ir.VectorType(_INT32, LANES), ["contract"]
    power = call.call_intrinsic("rint", builder.fmul(argument, constant(1 / log(2))))
    remainder = builder.fsub(
        argument, builder.fmul(power, constant(log(2)), flags=fused), flags=fused
    )
    series = constant(1 / factorial(6))
    for order in range(5, -1, -1):
        scaled = builder.fmul(series, remainder, flags=fused)
        series = builder.fadd(scaled, constant(1 / factorial(order)), flags=fused)
    exponent = builder.shl(builder.add(builder.fptosi(power, integer), integer(127)), integer(23))
    return builder.fmul(series, builder.bitcast(exponent, argument.type))


@_compile_as(_emit_exp)
def exp(vector: Vector) -> Vector:
    """Return the exponential of single-precision lanes, which must lie within ±87."""
    return np.exp(vector)


def _emit_sum(call: _Emitter) -> Any:
    vector = call.values[0]
    while width := vector.type.count // 2:
        halves = (call.permute(vector, list(range(start, start + width))) for start in (0, width))
        vector = call.builder.fadd(*halves)
    return call.builder.extract_element(vector, _INT32(0))


@_compile_as(_emit_sum, lambda vector: vector.dtype)
def sum_lanes(vector: Vector) -> Any:
    """Add the lanes."""
    return vector.sum()


def _emit_any(call: _Emitter) -> Any:
    bits = call.builder.bitcast(call.values[0], ir.IntType(LANES))
    return call.builder.icmp_unsigned("!=", bits, bits.type(0))


@_compile_as(_emit_any, lambda mask: types.boolean)
def any_lane(condition: Vector) -> bool:
    """Return whether a comparison holds in any lane."""
    return bool(condition.any())


def pad_to_lanes(count: int) -> int:
    """Round a length up to a whole number of vectors."""
    return -(-count // LANES) * LANES
