"""How the passes of attention reach their operands.

An *operand* is a pointer or None, and its walk: a batch's strides as in rows.py, the step from token to token, and the
step along the last dimension. A *call* is the operands' pointers, their walks, the batch's shape, a matrix's number and
that of the first in its group. READINGS has each operand's RUN (-1 if it is absent); then whether each varies from row
to row; then whether each is transposed; and last WHOLE and SHARED.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import matrix_tile, multiple, narrow
from opreg.backends.triton.rows import offset_of

# The order of the operands. The last two are what a pass writes.
Q, K, V, MASK, BIAS0, BIAS1, OUT, STATISTICS, REMAINDER, GRAD, DELTA, FIRST, SECOND, OPERANDS = map(
    constexpr, range(14)
)
# Whether all tiles lie inside their matrices, and the operand that a group shares, which is then loaded only once.
WHOLE, SHARED = constexpr(39), constexpr(40)


@triton.jit
def pointers_into(
    call: tl.tuple, WHICH: constexpr, row: tensor, column: tensor, lengths: tl.tuple, READINGS: constexpr
) -> tl.tuple:
    """Pointers to elements of operand WHICH's matrix, and which are inside it."""
    bases, walks, shape, batch, first = call
    walk = walks[WHICH]
    start = offset_of(first if READINGS[SHARED] == WHICH else batch, walk, shape)
    steps = walk[len(walk) - 2], walk[len(walk) - 1]
    if not READINGS[WHICH + OPERANDS]:
        row = tl.zeros((1, 1), tl.int32)
    return matrix_tile(
        bases[WHICH], start, steps, row, column, lengths, not READINGS[WHICH + 2 * OPERANDS], READINGS[WHICH]
    )


@triton.jit
def read_tile(
    call: tl.tuple, WHICH: constexpr, row: tensor, column: tensor, lengths: tl.tuple, READINGS: constexpr
) -> tensor:
    pointers, inside = pointers_into(call, WHICH, row, column, lengths, READINGS)
    return tl.load(pointers) if READINGS[WHOLE] else tl.load(pointers, inside, 0)


@triton.jit
def read_heads(
    call: tl.tuple, WHICH: constexpr, token: tensor, tokens: tensor, size: tensor, D: constexpr, READINGS: constexpr
) -> tensor:
    return read_tile(call, WHICH, token[:, None], tl.arange(0, D)[None, :], (tokens, size), READINGS)


@triton.jit
def write_heads(
    call: tl.tuple, WHICH: constexpr, token: tensor, tokens: tensor, size: tensor, values: tensor, READINGS: constexpr
) -> None:
    pointers, inside = pointers_into(
        call, WHICH, token[:, None], tl.arange(0, values.shape[1])[None, :], (tokens, size), READINGS
    )
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), inside)


@triton.jit
def _per_query(
    call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor, queries: tensor, READINGS: constexpr
) -> tl.tuple:
    """Pointers into one line of the statistics, or of delta, and which are inside it."""
    bases, walks, shape, batch, _ = call
    RUN: constexpr = READINGS[WHICH] if READINGS[WHICH] > 0 else 1
    start = offset_of(batch, walks[WHICH], shape) + line * walks[WHICH][len(walks[WHICH]) - 2]
    return bases[WHICH] + multiple(start, RUN) + query, (query < multiple(queries, RUN)) | READINGS[WHOLE]


@triton.jit
def read_line(
    call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor, queries: tensor, past: constexpr,
    READINGS: constexpr,
) -> tensor:  # fmt: skip
    pointers, inside = _per_query(call, WHICH, line, query, queries, READINGS)
    return tl.load(pointers, inside, past)


@triton.jit
def write_line(
    call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor, queries: tensor, values: tensor,
    READINGS: constexpr,
) -> None:  # fmt: skip
    pointers, inside = _per_query(call, WHICH, line, query, queries, READINGS)
    tl.store(pointers, values, inside)
