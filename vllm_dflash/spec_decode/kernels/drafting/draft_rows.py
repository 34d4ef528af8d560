"""Lay out the rows of a drafter's forward passes."""

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Rows, Verdict
from vllm_dflash.spec_decode.kernels.text import request_of
from vllm_dflash.spec_decode.nodes import NODES, POOL

BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def _context_rows(
    rows: Rows, lasts: tl.tensor, lone_rows: tl.tensor, query_start_loc: tl.tensor,
    count: tl.tensor, batch: Batch, verdict: Verdict, nowhere: tl.tensor, STEPS: tl.constexpr,
    NODES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    request = request_of(query_start_loc, tl.load(batch.num_reqs), row, STEPS)
    real = request < tl.load(batch.num_reqs)
    start = tl.load(query_start_loc + request)
    req_idx = tl.load(batch.idx_mapping + request, mask=real, other=0)
    accepted = tl.maximum(tl.load(verdict.num_sampled + request, mask=real, other=0) - 1, 0)
    kept = tl.load(batch.num_fixed + request, mask=real, other=0) + accepted
    index = row - start
    real &= index < kept
    cache_pos = tl.load(batch.num_computed_tokens + req_idx) - kept + index
    moved = real & (accepted > 0) & (tl.load(batch.tree) != 0)
    node = tl.where(moved, tl.load(verdict.path + request * NODES + index, moved, 0), index)
    text = batch.all_token_ids + req_idx.to(tl.int64) * batch.text_stride
    following = tl.maximum(tl.load(text + cache_pos + 1, mask=real, other=0), 0)
    tl.store(rows.input_ids + row, tl.minimum(following, batch.vocab_size - 1), mask=inside)
    tl.store(rows.positions + row, tl.where(real, cache_pos, 0), mask=inside)
    tl.store(rows.request + row, tl.where(real, request, 0), mask=inside)
    tl.store(rows.cache_pos + row, tl.where(real, cache_pos, -1), mask=inside)
    is_last = real & (index == kept - 1)
    attends = real
    if lone_rows is not None:
        attends = is_last
        tl.store(lone_rows + request, row, mask=is_last & inside)
    tl.store(rows.base + row, tl.where(attends, cache_pos + 1, 0), mask=inside)
    tl.store(rows.mask + row, 0, mask=inside)
    tl.store(rows.source + row, tl.where(real, start + node, 0), mask=inside)
    if lasts is not None:
        tl.store(lasts + row, tl.where(is_last, req_idx, nowhere), mask=inside)


def context_rows(
    rows: Rows,
    query_start_loc: Tensor,
    num_tokens: int,
    batch: Batch,
    verdict: Verdict,
    lasts: Tensor | None = None,
    lone_rows: Tensor | None = None,
) -> None:
    """The tokens that a step committed, where the target's pass had each request's rows.

    A row's input is the token after it, and its source is the target's row. `lasts` gets the
    `req_idx` at each request's last token, and `max_num_reqs` elsewhere. Given `lone_rows`, only
    those tokens attend, and it gets their rows.
    """
    _context_rows[(triton.cdiv(num_tokens, BLOCK),)](
        rows=rows,
        lasts=lasts,
        lone_rows=lone_rows,
        query_start_loc=query_start_loc,
        count=num_tokens,
        batch=batch,
        verdict=verdict,
        nowhere=batch.max_num_reqs,
        STEPS=batch.max_num_reqs.bit_length(),
        NODES=NODES,
        BLOCK=BLOCK,
    )


@triton.jit(do_not_specialize=["count", "each", "level"])
def _draft_rows(
    rows: Rows, count: tl.tensor, each: tl.tensor, batch: Batch, pool: Pool, level: tl.tensor,
    MASK_TOKEN: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    request = row // each
    index = row % each
    real = tl.load(batch.max_draft_len + request, mask=inside, other=0) > 0
    req_idx = tl.load(batch.idx_mapping + request, mask=real, other=0)
    context = tl.load(batch.num_computed_tokens + req_idx)
    limit = tl.load(batch.max_model_len)
    mask = tl.zeros((BLOCK,), tl.int64)
    if MASK_TOKEN is not None:
        at = batch.all_token_ids + req_idx.to(tl.int64) * batch.text_stride + context
        token = tl.load(at, mask=real & (index == 0), other=MASK_TOKEN)
        position = context + index
        cache_pos = context + index
        base = tl.minimum(context + each, limit)
        source = req_idx
    else:
        node = level * each + index
        token = tl.load(pool.token + request * POOL + node, mask=real, other=0)
        position = context + level
        cache_pos = context + node
        base = context
        above = tl.load(pool.parent + request * POOL + node, mask=real, other=0) % each
        source = tl.where(level == 0, req_idx, request * each + above)
        for _ in range(level + 1):
            mask |= tl.full((BLOCK,), 1, tl.int64) << node.to(tl.int64)
            node = tl.load(pool.parent + request * POOL + node, mask=real, other=0)
    tl.store(rows.input_ids + row, token, mask=inside)
    tl.store(rows.positions + row, tl.where(real, tl.minimum(position, limit - 1), 0), mask=inside)
    tl.store(rows.request + row, request, mask=inside)
    tl.store(rows.cache_pos + row, tl.where(real & (cache_pos < limit), cache_pos, -1), mask=inside)
    tl.store(rows.base + row, tl.where(real, base, 0), mask=inside)
    tl.store(rows.mask + row, tl.where(real, mask, 0), mask=inside)
    tl.store(rows.source + row, tl.where(real, source, 0), mask=inside)
    tl.store(rows.query_start_loc + request + 1, row + 1, mask=inside & (index == each - 1))


def block_rows(rows: Rows, batch: Batch, num_reqs: int, queries: int, mask_token: int) -> None:
    """The last sampled token, then masks, all of which see each other."""
    count = num_reqs * queries
    _draft_rows[(triton.cdiv(count, BLOCK),)](
        rows=rows,
        count=count,
        each=queries,
        batch=batch,
        pool=None,
        level=0,
        MASK_TOKEN=mask_token,
        POOL=POOL,
        BLOCK=BLOCK,
    )


def level_rows(rows: Rows, batch: Batch, num_reqs: int, pool: Pool, level: int, beam: int) -> None:
    """The pool's nodes at `level`, each seeing its ancestors.

    A row's source is its parent's row in the pass before or, at level 0, its `req_idx`.
    """
    count = num_reqs * beam
    _draft_rows[(triton.cdiv(count, BLOCK),)](
        rows=rows,
        count=count,
        each=beam,
        batch=batch,
        pool=pool,
        level=level,
        MASK_TOKEN=None,
        POOL=POOL,
        BLOCK=BLOCK,
    )
