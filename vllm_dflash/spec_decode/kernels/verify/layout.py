"""Share the step's budget among the drafts, and lay out the target's rows."""

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import LogitsRows, Rows, Tree
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.drafting.arrange import COST_BITS, COSTLIEST
from vllm_dflash.spec_decode.kernels.text import request_of
from vllm_dflash.spec_decode.nodes import NODES

BLOCK = 256


@skippable
@triton.jit
def _share_budget(
    tree: Tree, batch: Batch, REQUESTS: tl.constexpr, DRAFTS: tl.constexpr, NODES: tl.constexpr
) -> None:
    request = tl.arange(0, REQUESTS)
    draft = tl.arange(0, DRAFTS)
    drafting = (
        tl.load(batch.max_draft_len + request, mask=request < tl.load(batch.num_reqs), other=0) > 0
    )
    count = tl.load(tree.num_offered + request, mask=drafting, other=0)
    left = tl.load(batch.budget)
    if tl.sum(count) > left:
        at = request[:, None] * NODES + 1 + draft[None, :]
        cost = tl.load(tree.cost + at, mask=draft[None, :] < count[:, None], other=COSTLIEST)
        bar = 0  # the highest at which every cheaper draft fits
        for bit in range(COST_BITS):
            higher = bar + (tl.full((), COSTLIEST // 2, tl.int32) >> bit)
            fits = tl.sum(tl.sum((cost < higher).to(tl.int32), axis=1)) <= left
            bar = tl.where(fits, higher, bar)
        count = tl.sum((cost < bar).to(tl.int32), axis=1)
        tied = tl.sum((cost == bar).to(tl.int32), axis=1)
        spare = left - tl.sum(count) - (tl.cumsum(tied, 0) - tied)
        count += tl.minimum(tl.maximum(spare, 0), tied)
    tl.store(tree.num_verified + request, count, mask=drafting)


def share_budget(tree: Tree, batch: Batch, num_reqs: int, drafts: int) -> None:
    """Give the budget to the likeliest drafts of the batch, which are a prefix of each tree."""
    requests = triton.next_power_of_2(max(num_reqs, 16))
    drafts = triton.next_power_of_2(drafts)
    warps = min(max(requests * drafts // 1024, 2), 16)
    _share_budget[(1,)](
        tree=tree, batch=batch, REQUESTS=requests, DRAFTS=drafts, NODES=NODES, num_warps=warps
    )


@skippable
@triton.jit
def _offsets(
    rows: Rows, logits: LogitsRows, tree: Tree, batch: Batch, size: tl.tensor, SIZE: tl.constexpr
) -> None:
    request = tl.arange(0, SIZE)
    inside = request < size
    fixed = tl.load(batch.num_fixed + request, mask=inside, other=0)
    real = fixed > 0
    drafting = tl.load(batch.max_draft_len + request, mask=real, other=0) > 0
    drafts = tl.load(tree.num_verified + request, mask=drafting, other=0)
    req_idx = tl.load(batch.idx_mapping + request, mask=real, other=0)
    context = tl.load(batch.num_computed_tokens + req_idx, mask=real, other=0)
    tl.store(rows.query_start_loc + 1 + request, tl.cumsum(fixed + drafts, 0), inside)
    tl.store(logits.cu_num_logits + 1 + request, tl.cumsum(real.to(tl.int32) + drafts, 0), inside)
    tl.store(rows.seq_lens + request, context + fixed + drafts, inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _lay_out(
    rows: Rows, logits: LogitsRows, tree: Tree, batch: Batch, num_tokens: tl.tensor,
    STEPS: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < num_tokens
    num_reqs = tl.load(batch.num_reqs)
    request = request_of(rows.query_start_loc, num_reqs, row, STEPS)
    real = request < num_reqs
    start = tl.load(rows.query_start_loc + request)
    req_idx = tl.load(batch.idx_mapping + request, mask=real, other=0)
    context = tl.load(batch.num_computed_tokens + req_idx, mask=real, other=0)
    fixed = tl.load(batch.num_fixed + request, mask=real, other=0)
    cache_pos = context + row - start
    node = row - start - (fixed - 1)  # the last fixed token is the root
    draft = real & (node > 0)
    at = request * NODES + node

    text = batch.all_token_ids + req_idx.to(tl.int64) * batch.text_stride
    given = tl.load(text + cache_pos, mask=real & ~draft, other=0)
    token = tl.where(draft, tl.load(tree.token + at, mask=draft, other=0), given)
    position = tl.where(draft, context + tl.load(tree.depth + at, mask=draft, other=0), cache_pos)
    parent = start + tl.load(tree.parent + at, mask=draft, other=0)
    parent = tl.where(draft, parent, tl.where(real & (row > start), row - 1, -1))
    tl.store(rows.input_ids + row, token, mask=inside)
    tl.store(rows.positions + row, tl.where(real, position, 0), mask=inside)
    tl.store(rows.is_padding + row, ~real, mask=inside)
    tl.store(rows.request + row, tl.where(real, request, 0), mask=inside)
    tl.store(rows.cache_pos + row, tl.where(real, cache_pos, -1), mask=inside)
    tl.store(
        rows.base + row, tl.where(draft, context, tl.where(real, cache_pos + 1, 0)), mask=inside
    )
    tl.store(rows.mask + row, tl.load(tree.ancestors + at, mask=draft, other=0), mask=inside)
    tl.store(rows.source + row, parent, mask=inside)

    index = tl.load(logits.cu_num_logits + request) + node
    sampled = real & (node >= 0)
    tl.store(logits.logits_indices + index, row, mask=sampled)
    tl.store(logits.request + index, request, mask=sampled)
    tl.store(logits.node + index, node, mask=sampled)
    unused = inside & (row >= tl.load(logits.cu_num_logits + num_reqs))
    tl.store(logits.logits_indices + row, 0, mask=unused)
    tl.store(logits.request + row, 0, mask=unused)
    tl.store(logits.node + row, 0, mask=unused)


def lay_out(rows: Rows, logits: LogitsRows, tree: Tree, batch: Batch, num_tokens: int) -> None:
    """`rows.source` is each row's parent in this pass, or -1 for a request's first."""
    size = batch.max_num_reqs
    _offsets[(1,)](
        rows=rows,
        logits=logits,
        tree=tree,
        batch=batch,
        size=size,
        SIZE=triton.next_power_of_2(size),
    )
    _lay_out[(triton.cdiv(num_tokens, BLOCK),)](
        rows=rows,
        logits=logits,
        tree=tree,
        batch=batch,
        num_tokens=num_tokens,
        STEPS=size.bit_length(),
        NODES=NODES,
        BLOCK=BLOCK,
    )
