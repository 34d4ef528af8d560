"""Add a chain of tokens to a pool of drafts, sharing the nodes that are there already."""

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.drafting.calibration import (
    AGREED,
    ALONE,
    FORCED,
    FORK,
    OVERRULED,
    RIVAL,
    STEPS,
    bin_of,
    length_grade,
)
from vllm_dflash.spec_decode.kernels.drafting.copy_match import copy_of
from vllm_dflash.spec_decode.nodes import POOL, Span


@triton.jit
def _graft(
    pool: Pool, batch: Batch, drafted: tl.tensor, chain: tl.tensor, period: tl.tensor,
    count: tl.tensor, matched: tl.tensor, SIZE: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    """`count` tokens from `chain`, which repeats after `period`. They take an earlier graft's room.

    `matched` is the length of a copy's match, or None for text that a grammar forces.
    """
    request = tl.program_id(0)
    node = tl.arange(0, SIZE)
    at = request * POOL + node
    bin = tl.load(pool.bin + at, mask=node < drafted, other=-1)
    token = tl.load(pool.token + at)
    parent = tl.load(pool.parent + at)
    depth = tl.load(pool.depth + at)
    needs = tl.load(pool.needs + at)
    unhinted = tl.load(batch.successors) == 0  # or else the drafter has weighed the copy already
    tip = -1
    for i in range(count):
        added = tl.load(chain + i % period)
        added = tl.minimum(tl.maximum(added, 0), batch.vocab_size - 1)  # a multimodal placeholder
        child = (parent == tip) & (bin >= 0)
        same = child & (token == added)
        found = tl.max(tl.where(same, node + 1, tl.where(child, 0, -1))) - 1
        new = (node == drafted + i) & (found < 0)
        if matched is None:
            bin = tl.where(child, bin_of(batch, request, OVERRULED, bin % STEPS), bin)
            bin = tl.where(new | same, bin_of(batch, request, FORCED, tl.minimum(i, 1)), bin)
        else:
            kind = tl.where(same, AGREED, RIVAL) + length_grade(matched + i)
            bin = tl.where(child & unhinted, bin_of(batch, request, kind, bin % STEPS), bin)
            own = tl.where(found == -1, FORK, ALONE)
            step = tl.minimum(matched + i, STEPS - 1)
            bin = tl.where(new, bin_of(batch, request, own, step), bin)
        token = tl.where(new, added, token)
        parent = tl.where(new, tip, parent)
        depth = tl.where(new, i + 1, depth)
        needs = tl.where(new | same, 0, needs)
        tip = tl.where(found < 0, drafted + i, found)
    tl.debug_barrier()
    tl.store(pool.token + at, token)
    tl.store(pool.parent + at, parent)
    tl.store(pool.depth + at, depth)
    tl.store(pool.needs + at, needs)
    tl.store(pool.bin + at, bin)


@skippable
@triton.jit(do_not_specialize=["drafted"])
def _graft_copy(
    pool: Pool, batch: Batch, drafted: tl.tensor, matches: tl.tensor, SCANNERS: tl.constexpr,
    SIZE: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if (tl.load(batch.max_draft_len + request) == 0) | (tl.load(batch.copy) == 0):
        return
    matched, chain, period, count = copy_of(batch, request, matches, SCANNERS)
    if matched > 0:
        _graft(pool, batch, drafted, chain, period, count, matched, SIZE, POOL)


def graft_copy(pool: Pool, batch: Batch, matches: Tensor, span: Span) -> None:
    """Add what followed each request's match: see `find_matches`."""
    _graft_copy[(span.num_reqs,)](
        pool=pool,
        batch=batch,
        drafted=span.drafted,
        matches=matches,
        SCANNERS=matches.shape[1],
        SIZE=span.size,
        POOL=POOL,
        num_warps=span.warps,
    )


@skippable
@triton.jit(do_not_specialize=["drafted"])
def _graft_forced(
    pool: Pool, batch: Batch, drafted: tl.tensor, forced: tl.tensor, STRIDE: tl.constexpr,
    SIZE: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(batch.forced) == 0:
        return
    forced += tl.program_id(0) * STRIDE
    count = tl.minimum(tl.load(forced), tl.load(batch.max_draft_len + tl.program_id(0)))
    if count > 0:
        _graft(pool, batch, drafted, forced + 1, count, count, None, SIZE, POOL)


def graft_forced(pool: Pool, batch: Batch, forced: Tensor, span: Span) -> None:
    """`forced` is [max_num_reqs, 1 + max_draft_len]: a count, then that many tokens."""
    _graft_forced[(span.num_reqs,)](
        pool=pool,
        batch=batch,
        drafted=span.drafted,
        forced=forced,
        STRIDE=forced.stride(0),
        SIZE=span.size,
        POOL=POOL,
        num_warps=span.warps,
    )
