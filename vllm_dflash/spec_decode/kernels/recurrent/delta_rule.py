"""The gated delta rule over one chunk of a prompt, a chain or a tree.

Let S be the state before the chunk, and D[i, j] the decay from row j to row i, or 0 unless j is an
ancestor of i. With g[i] the decay from S to row i, the rows' updates and outputs are

    u[i] = beta[i] (v[i] - g[i] S k[i] - sum over j < i of D[i, j] (k[i] . k[j]) u[j])
    o[i] = g[i] S q[i] + sum over j <= i of D[i, j] (q[i] . k[j]) u[j]

Parents come before children, so the first is a triangular system. `solve` inverts it for all
chunks at once, without reading S. `delta_chunk` then needs only matrix products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.recurrent.routes import (
    CHUNK_FIELDS,
    FIRST_ROW,
    NARROW,
    ROWS_LEFT,
    LayerMetadata,
    Routes,
)


class DeltaGates(NamedTuple):
    """A row's decay is exp(-exp(A_log) softplus(a + dt_bias)), and its beta a scaled sigmoid(b)."""

    a: Tensor  # [tokens, HV]
    b: Tensor
    A_log: Tensor  # [HV]
    dt_bias: Tensor
    a_stride: int
    b_stride: int
    beta_scale: float


class Solution(NamedTuple):
    """By row and head. A row's matrices have a column for each row of its chunk."""

    matrices: Tensor  # [tokens, HV, 2, ROWS]: the inverse times beta, and D (q . k)
    decays: Tensor  # [tokens, HV]: the logarithm of g


@triton.jit
def _invert(lower: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, by doubling the inverted blocks on the diagonal.

    A power series would be shorter, but its terms grow large when keys repeat.
    """
    i = tl.arange(0, ROWS)[:, None]
    j = tl.arange(0, ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    size = 2
    while size < count:
        corners = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        size *= 2
    return inverse


@skippable
@triton.jit(do_not_specialize=["first_chunk"])
def _solve(
    solution: Solution, qkv: tl.tensor, gates: DeltaGates, routes: Routes, first_chunk: tl.tensor,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, HISTORY: tl.constexpr,
    LOG: tl.constexpr, ROWS: tl.constexpr, IS_WIDE: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    num_items = tl.load(routes.num_chunks + IS_WIDE) * HV
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        chunk = routes.chunks + (first_chunk + item // HV) * CHUNK_FIELDS
        head = item % HV
        count = tl.minimum(tl.load(chunk + ROWS_LEFT), ROWS)
        index = tl.arange(0, ROWS)
        row = tl.load(chunk + FIRST_ROW).to(tl.int64) + index
        live = index < count
        queries = qkv + row[:, None] * CHANNELS + head // (HV // HK) * K + tl.arange(0, K)[None, :]
        q = tl.load(queries, live[:, None], 0.0)
        k = tl.load(queries + HK * K, live[:, None], 0.0)
        a = tl.load(gates.a + row * gates.a_stride + head, live, 0.0).to(tl.float32)
        b = tl.load(gates.b + row * gates.b_stride + head, live, 0.0).to(tl.float32)
        ancestors = tl.load(routes.ancestors + row, live, 0)

        a += tl.load(gates.dt_bias + head).to(tl.float32)
        softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
        own_decay = -tl.exp(tl.load(gates.A_log + head).to(tl.float32)) * softplus
        beta = tl.sigmoid(b) * gates.beta_scale
        follows = (ancestors[:, None] >> index[None, :].to(tl.int64)) & 1 != 0
        decays = tl.sum(tl.where(follows, own_decay[None, :], 0.0), 1)
        tl.store(solution.decays + row * HV + head, decays, live)

        between = tl.where(follows, tl.exp(decays[:, None] - decays[None, :]), 0.0)
        matrices = solution.matrices + (row[:, None] * HV + head) * (2 * ROWS) + index[None, :]
        tl.store(matrices + ROWS, tl.dot(q, tl.trans(k)) * between, live[:, None])
        lower = tl.dot(k, tl.trans(k)) * between * beta[:, None]
        inverse = _invert(tl.where(index[:, None] > index[None, :], lower, 0.0), count, ROWS)
        tl.store(matrices, inverse * beta[None, :], live[:, None])


def solve(
    qkv: Tensor,
    gates: DeltaGates,
    metadata: LayerMetadata,
    is_wide: int,  # the class of chunks to solve
    max_num_chunks: int,
    num_sms: int,
) -> Solution:
    sizes = metadata.sizes
    rows = metadata.tiling[is_wide]
    solution = Solution(
        matrices=qkv.new_empty(len(qkv), sizes.HV, 2, rows),
        decays=qkv.new_empty(len(qkv), sizes.HV, dtype=torch.float32),
    )
    _solve[(min(max_num_chunks * sizes.HV, (4 if is_wide else 32) * num_sms),)](
        solution=solution,
        qkv=qkv,
        gates=gates,
        routes=metadata.routes,
        first_chunk=is_wide * len(metadata.routes.query_len),
        **sizes._asdict(),
        ROWS=rows,
        IS_WIDE=is_wide,
        num_warps=rows // NARROW,
        num_stages=1,
    )
    return solution


@triton.jit
def delta_chunk(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, solution: Solution,
    first_row: tl.tensor, count: tl.tensor, head: tl.tensor, HV: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The chunk's outputs [ROWS, BV], updates [BV, ROWS] and decays [ROWS]."""
    index = tl.arange(0, ROWS)
    live = index < count
    matrices = solution.matrices + (first_row * HV + head) * (2 * ROWS)
    matrices += index[:, None] * (HV * 2 * ROWS) + index[None, :]
    inverse = tl.load(matrices, live[:, None], 0.0)
    scores = tl.load(matrices + ROWS, live[:, None], 0.0)
    decays = tl.load(solution.decays + first_row * HV + head + index * HV, live, 0.0)

    # Products are [BV, ROWS], so that the state is the large operand, which stays in registers.
    state = state.to(k.dtype)
    g = tl.exp(decays)[None, :]
    errors = tl.trans(v) - tl.dot(state, tl.trans(k)) * g
    updates = tl.dot(errors.to(k.dtype), tl.trans(inverse)).to(k.dtype)
    outputs = tl.dot(updates, tl.trans(scores), tl.dot(state, tl.trans(q)) * g)
    return tl.trans(outputs.to(k.dtype)), updates, decays
