"""What kernels do to tiles: masked access to row-major matrices, norms and activations.

Row numbers are 32-bit and offsets 64-bit. Whatever lies outside a matrix reads as zero and is not written.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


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
def add_column_sums(Vector, columns, WIDTH: tl.constexpr, tile):
    tl.atomic_add(Vector + columns, tl.sum(tile, 0), columns < WIDTH, sem="relaxed")


@triton.jit
def multiply(left, right, onto):
    """onto + left @ right, with operands in the precision of `right` and float32 sums."""
    return tl.dot(left.to(right.dtype), right, onto, input_precision="ieee")


@triton.jit
def normalise(x, USED: tl.constexpr):
    """A layer norm over the first USED columns, without its gain; the others must be zero. Also 1 / deviation."""
    x = x.to(tl.float32)
    x = tl.where(tl.arange(0, x.shape[1])[None, :] < USED, x - tl.sum(x, 1)[:, None] * (1 / USED), 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) * (1 / USED) + 1e-5)[:, None]
    return x * scale, scale


@triton.jit
def normalise_backward(dnormal, normal, scale, USED: tl.constexpr):
    used = tl.arange(0, normal.shape[1])[None, :] < USED
    dnormal = tl.where(used, dnormal.to(tl.float32), 0.0)
    shared = tl.sum(dnormal, 1)[:, None] + normal * tl.sum(dnormal * normal, 1)[:, None]
    return tl.where(used, scale * (dnormal - shared * (1 / USED)), 0.0)


@triton.jit
def with_one(x, COLUMN: tl.constexpr):
    """A column of ones turns a bias into a column of the next matrix."""
    return tl.where(tl.arange(0, x.shape[1])[None, :] == COLUMN, 1.0, x)


@triton.jit
def sigmoid(x):
    root = tl.rsqrt(1.0 + tl.exp2(tl.minimum(x * -LOG2E, 126.0)))  # one instruction, where a division takes several
    return root * root


@triton.jit
def softplus(x):
    """By a polynomial for log(1 + e) / e, good to 3e-7 of the result however small; 1 + e would round e away."""
    e = tl.exp2(tl.abs(x) * -LOG2E)
    ratio = 0.177567866 + e * (-0.107850147 + e * (0.044211554 + e * -0.008573897))
    ratio = 0.999999810 + e * (-0.499974483 + e * (0.332761618 + e * (-0.244995279 + e * ratio)))
    return tl.where(x > 0, x, 0.0) + e * ratio


@triton.jit
def softplus_slope(y):
    """The derivative of softplus where it equals y: 1 - exp(-y), by its series where that cancels."""
    return tl.where(y < 0.03, y * (1.0 + y * (y * (1 / 6) - 0.5)), 1.0 - tl.exp2(y * -LOG2E))
