"""What kernels do to tiles: masked access to row-major matrices, norms and activations.

Row numbers are 32-bit and offsets 64-bit. Whatever lies outside a matrix reads as zero and is not written.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
LIFT = tl.constexpr(0.25)
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter has no assembly


@triton.jit
def own_rows(ROWS: tl.constexpr):
    return tl.program_id(0) * ROWS + tl.arange(0, ROWS)


@triton.jit
def locate(rows, height, columns, WIDTH: tl.constexpr):
    inside = (rows[:, None] < height) & (columns[None, :] < WIDTH)
    return rows[:, None].to(tl.int64) * WIDTH + columns[None, :], inside


@triton.jit
def load(Matrix, rows, height, columns, WIDTH: tl.constexpr):
    at, inside = locate(rows, height, columns, WIDTH)
    return tl.load(Matrix + at, inside, 0.0)


@triton.jit
def store(Matrix, rows, height, columns, WIDTH: tl.constexpr, tile):
    at, inside = locate(rows, height, columns, WIDTH)
    tl.store(Matrix + at, tile, inside)


@triton.jit
def load_row(Vector, columns, WIDTH: tl.constexpr):
    return tl.load(Vector + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def add(Matrix, rows, height, columns, WIDTH: tl.constexpr, tile):
    at, inside = locate(rows, height, columns, WIDTH)
    tl.atomic_add(Matrix + at, tile, inside, sem="relaxed")


@triton.jit
def add_row(Vector, columns, WIDTH: tl.constexpr, values):
    tl.atomic_add(Vector + columns, values, columns < WIDTH, sem="relaxed")


@triton.jit
def multiply(left, right, onto):
    """onto + left @ right, with operands in the precision of `right` and float32 sums."""
    return tl.dot(left.to(right.dtype), right, onto, input_precision="ieee")


@triton.jit
def moments(x, USED: tl.constexpr):
    """The mean and 1 / deviation of the first USED columns; the others must be zero."""
    exact = x.to(tl.float32)
    mean = tl.sum(exact, 1)[:, None] * (1 / USED)
    if x.dtype.primitive_bitwidth == 16:  # which has lost more digits than this difference can
        variance = tl.maximum(tl.sum(exact * exact, 1)[:, None] * (1 / USED) - mean * mean, 0.0)
    else:
        centred = tl.where(tl.arange(0, x.shape[1])[None, :] < USED, exact - mean, 0.0)
        variance = tl.sum(centred * centred, 1)[:, None] * (1 / USED)
    return mean, tl.rsqrt(variance + 1e-5)


@triton.jit
def normalise(x, USED: tl.constexpr):
    """A layer norm without its gain, and 1 / deviation. The columns after USED are finite, but mean nothing."""
    mean, scale = moments(x, USED)
    return x * scale - mean * scale, scale


@triton.jit
def lifted(x, USED: tl.constexpr, inside):
    """The norm plus LIFT, for pixels `inside` the picture; the others must be zero, and stay so.

    A norm sums to zero, so the sum of a row of the next matrix meets LIFT alone, and serves as its bias.
    """
    mean, scale = moments(x, USED)
    return (x * scale + (tl.where(inside, LIFT, 0.0) - mean * scale)).to(x.dtype)


@triton.jit
def normalise_backward(dnormal, normal, scale, USED: tl.constexpr):
    used = tl.arange(0, normal.shape[1])[None, :] < USED
    dnormal = tl.where(used, dnormal.to(tl.float32), 0.0)
    shared = tl.sum(dnormal, 1)[:, None] + normal * tl.sum(dnormal * normal, 1)[:, None]
    return tl.where(used, scale * (dnormal - shared * (1 / USED)), 0.0)


@triton.jit
def fma(a, b, c):
    """Left to itself, the assembler does not always take two float16 values in one instruction."""
    if c.dtype == tl.float16 and COMPILED:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], c.dtype, True, 2)
    else:
        result = a * b + c
    return result


@triton.jit
def _tanh_of_half(x):
    if x.dtype == tl.float16 and COMPILED:
        tanh = tl.inline_asm_elementwise("tanh.approx.f16x2 $0, $1;", "=r,r", [x * 0.5], x.dtype, True, 2)
    else:
        root = tl.rsqrt(1.0 + tl.exp2(tl.minimum(x.to(tl.float32) * -LOG2E, 126.0)))  # a division takes longer
        tanh = (2 * root * root - 1).to(x.dtype)
    return tanh


@triton.jit
def silu(x):
    return fma(x * 0.5, _tanh_of_half(x), x * 0.5)


@triton.jit
def silu_slope(x):
    share = _tanh_of_half(x) * 0.5 + 0.5
    return fma(silu(x), 1 - share, share)


@triton.jit
def softplus(x, DTYPE: tl.constexpr):
    """By a polynomial for log(1 + e) / e, as good as DTYPE however small the result; 1 + e would round e away."""
    e = tl.exp2(tl.abs(x) * -LOG2E)
    if tl.float16 == DTYPE:
        ratio = 0.99960691 + e * (-0.48641344 + e * (0.25402432 + e * -0.07434314))
    else:
        ratio = 0.177567866 + e * (-0.107850147 + e * (0.044211554 + e * -0.008573897))
        ratio = 0.999999810 + e * (-0.499974483 + e * (0.332761618 + e * (-0.244995279 + e * ratio)))
    return tl.maximum(x, 0.0) + e * ratio


@triton.jit
def softplus_slope(y):
    """The derivative of softplus where it equals y: 1 - exp(-y), by its series where that cancels."""
    return tl.where(y < 0.03, y * (1.0 + y * (y * (1 / 6) - 0.5)), 1.0 - tl.exp2(y * -LOG2E))
