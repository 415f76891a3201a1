"""A vector of float32 for Numba, with the arithmetic operators and a few functions.

Numba's own loop vectoriser neither keeps tiles in registers nor uses 16-bit products, so kernels spell vectors out.
They lower to generic LLVM, which suits any processor; AVX-512 has shorter ways to take powers.
"""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

# Numba's stubs describe these as Python sees them, not as compiled code calls them.
intrinsic: Any = numba.extending.intrinsic
njit: Any = numba.njit

_PROCESSOR = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _PROCESSOR[2].split(",")
AVX512 = {"+avx512dq", "+avx512bw"} <= set(_FEATURES)
# Xeons with AMX have the bfloat16 dot product too, but run it at half the speed of float32.
BFLOAT16 = AVX512 and "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES
VNNI = "+avx512vnni" in _FEATURES or "+avxvnni" in _FEATURES
# Elsewhere, int16 products are up to twice as fast as float32. On Arm, and with AVX-512 but no VNNI, they gain nothing.
INT16 = not BFLOAT16 and (VNNI if AVX512 else "+avx2" in _FEATURES)
LANES = 16 if AVX512 else 8
LOG2E = 1.4426950408889634

I32, F32 = ir.IntType(32), ir.FloatType()
FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Vector = Any  # in annotations; Numba infers the real type

# Numba notices changes to a kernel's own file only, not to the files of what it calls. And it has no lock on its
# cache, so unlike processors that compile at once into a shared folder could be handed each other's code.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_EDITION = hashlib.sha256(_SOURCES + repr(_PROCESSOR).encode()).hexdigest()[:8]


def kernel(function: Callable[..., None]) -> Any:
    """Compiled for Python's threads to call, and cached on disk."""
    function.__qualname__ += "_" + _EDITION
    compiled = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # no folder is writable, as in a read-only container
        compiled.enable_caching()
    return compiled


def step(function: Callable[..., Any]) -> Any:
    """Compiled as part of the kernels that call it: once, and not again for each constant argument."""
    compiled = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, keywords: template([types.unliteral(arg) for arg in args], keywords)
    return compiled


class VectorType(types.Type):
    pass


VECTOR = VectorType("Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: types.Type):
        super().__init__(manager, numba_type, FLOATS)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value, flags: tuple[str, ...] = ()) -> ir.Value:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(function, args, fastmath=flags)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, INTEGERS(None))


def _define(function: Callable[..., Any], build: Callable[..., ir.Value], arity: int) -> None:
    """Gives `function` a meaning for vectors; a number beside a vector fills every lane."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        vectors = [
            value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return build(builder, *vectors)

    typers: dict[int, Any] = {
        1: lambda a: VECTOR if a == VECTOR else None,
        2: lambda a, b: VECTOR if VECTOR in (a, b) else None,
    }
    type_callable(function)(lambda context: typers[arity])
    mixed = [(VectorType, types.Number), (types.Number, VectorType)] if arity == 2 else []
    for signature in [(VectorType,) * arity, *mixed]:
        lower_builtin(function, *signature)(lower)


def _polynomial(builder: ir.IRBuilder, x: ir.Value, *coefficients: float) -> ir.Value:
    result = FLOATS(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, result, x, FLOATS(coefficient))
    return result


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """A NaN in `a` passes through, so that a broken run shows."""
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, lambda builder, a, b, op=_instruction: getattr(builder, op)(a, b, flags=("contract",)), 2)
_define(abs, lambda builder, x: call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x), 1)


def _function(build: Callable[..., ir.Value]) -> Any:
    """A Numba function of one vector, from the code that builds its LLVM."""

    def typed(_: Any, x: types.Type) -> Any:
        return VECTOR(VECTOR), lambda context, builder, signature, args: build(builder, args[0])

    return intrinsic(typed)


@intrinsic
def splat(_: Any, number: types.Type) -> Any:
    return VECTOR(types.float32), lambda context, builder, signature, args: broadcast(builder, args[0])


@intrinsic
def total(_: Any, x: types.Type) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(-0.0), args[0], flags=("reassoc",))

    return types.float32(VECTOR), build


def _exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """To 3e-4, with the exact value and slope just below whole numbers, so that slow decays keep their rate.

    Only with AVX-512 may `x` be positive.
    """
    coefficients = (1.0, 0.6975906, 0.2185244, 0.0838850)
    if AVX512:
        rest = (FLOATS(None), ir.IntType(16)(-1), I32(4))  # unmasked, in the current rounding mode
        fraction = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, I32(9), *rest)
        power = _polynomial(builder, fraction, *coefficients)
        return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, power, x, *rest)
    x = _larger(builder, x, FLOATS(-100.0))
    whole = call(builder, f"llvm.floor.v{LANES}f32", FLOATS, x)
    exponent = builder.shl(builder.bitcast(builder.fadd(whole, FLOATS(2.0**23 + 127)), INTEGERS), INTEGERS(23))
    return builder.fmul(_polynomial(builder, builder.fsub(x, whole), *coefficients), builder.bitcast(exponent, FLOATS))


def _growth(squarings: int, *coefficients: float) -> Any:
    """A stand-in for 2**-x, x <= 0, in half the work of `exp2`: a power of a cubic, fitted for its reciprocal."""

    def build(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        power = _polynomial(builder, x, 1.0, *coefficients)
        for _ in range(squarings):
            power = builder.fmul(power, power, flags=("contract",))
        return power

    return _function(build)


exp2 = _function(_exp2)
_rough_growth = _growth(2, -0.1732868, 0.01471254, -0.001134671)  # 2**x to within 4e-4 * (1 - 2**x)
_fine_growth = _growth(3, -0.0866434, 0.003732875, -0.0001252632)  # to within 6e-5 * (1 - 2**x)
square_root = _function(lambda builder, x: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x))
positive = _function(lambda builder, x: _larger(builder, x, FLOATS(0.0)))
# log(1 + x) on [0, 1], to 1e-5 of its value
log1p = _function(
    lambda builder, x: _polynomial(builder, x, 0.0, 0.9999916, -0.4993613, 0.3252065, -0.2100482, 0.1012218, -0.0238690)
)


@step
def decayed(value: Vector, exponent: Vector) -> Vector:
    """value * 2**exponent, for exponent <= 0."""
    return value * exp2(exponent) if AVX512 else value / _rough_growth(exponent)


@step
def sigmoid(x: Vector) -> Vector:
    """Accurate for its size even far below 0, as gradients must be."""
    return exp2((x - positive(x)) * LOG2E) / (1.0 + exp2(abs(x) * -LOG2E))


@step
def swish(x: Vector) -> Vector:
    """x * sigmoid(x)"""
    return x / (1.0 + exp2(x * -LOG2E)) if AVX512 else positive(x) - abs(x) / (1.0 + _fine_growth(abs(x) * -LOG2E))


@step
def softplus(x: Vector) -> Vector:
    return positive(x) + log1p(exp2(abs(x) * -LOG2E))
