"""Share the step's budget among the drafts, and lay out the target's rows."""

import torch
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Tree
from vllm_dflash.spec_decode.kernels.arrange import COST_BITS, COSTLIEST
from vllm_dflash.spec_decode.kernels.paging import request_of
from vllm_dflash.spec_decode.shapes import NODES

BLOCK = 256


class Picks:
    """The rows at which the target is sampled: each request's root, then its drafts."""

    def __init__(self, requests: int, tokens: int, device: torch.device) -> None:
        self.start = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self.row = torch.zeros(tokens, dtype=torch.int32, device=device)
        self.request = torch.zeros(tokens, dtype=torch.int32, device=device)


@triton.jit
def _share_budget(
    verified: tl.tensor, offered: tl.tensor, costs: tl.tensor, requests: tl.tensor,
    reaches: tl.tensor, budget: tl.tensor, REQUESTS: tl.constexpr, DRAFTS: tl.constexpr,
    NODES: tl.constexpr,
) -> None:  # fmt: skip
    request, draft = tl.arange(0, REQUESTS), tl.arange(0, DRAFTS)
    drafting = tl.load(reaches + request, mask=request < tl.load(requests), other=0) > 0
    count = tl.load(offered + request, mask=drafting, other=0)
    left = tl.load(budget)
    if tl.sum(count) > left:
        at = request[:, None] * NODES + 1 + draft[None, :]
        cost = tl.load(costs + at, mask=draft[None, :] < count[:, None], other=COSTLIEST)
        bar = 0  # the highest at which every cheaper draft fits
        for bit in range(COST_BITS):
            higher = bar + (tl.full((), COSTLIEST // 2, tl.int32) >> bit)
            fits = tl.sum(tl.sum((cost < higher).to(tl.int32), axis=1)) <= left
            bar = tl.where(fits, higher, bar)
        count = tl.sum((cost < bar).to(tl.int32), axis=1)
        tied = tl.sum((cost == bar).to(tl.int32), axis=1)
        spare = left - tl.sum(count) - (tl.cumsum(tied, 0) - tied)
        count += tl.minimum(tl.maximum(spare, 0), tied)
    tl.store(verified + request, count, mask=drafting)


def share_budget(tree: Tree, batch: Batch, requests: int, drafts: int) -> None:
    """Give the budget to the likeliest drafts of the batch, which are a prefix of each tree."""
    shape = triton.next_power_of_2(max(requests, 16)), triton.next_power_of_2(drafts)
    _share_budget[(1,)](
        tree.verified, tree.offered, tree.cost, batch.requests, batch.reach, batch.budget,
        *shape, NODES, num_warps=min(max(shape[0] * shape[1] // 1024, 2), 16),
    )  # fmt: skip


@triton.jit
def _offsets(
    query_start: tl.tensor, pick_start: tl.tensor, seq_lens: tl.tensor, verified: tl.tensor,
    tokens: tl.tensor, state_rows: tl.tensor, fixeds: tl.tensor, reaches: tl.tensor,
    computed: tl.tensor, size: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(tokens) == 0:
        return
    request = tl.arange(0, SIZE)
    inside = request < size
    fixed = tl.load(fixeds + request, mask=inside, other=0)
    real = fixed > 0
    drafting = tl.load(reaches + request, mask=real, other=0) > 0
    drafts = tl.load(verified + request, mask=drafting, other=0)
    context = tl.load(computed + tl.load(state_rows + request, mask=real, other=0), real, 0)
    tl.store(query_start, 0)
    tl.store(query_start + 1 + request, tl.cumsum(fixed + drafts, 0), mask=inside)
    tl.store(pick_start + 1 + request, tl.cumsum(real.to(tl.int32) + drafts, 0), mask=inside)
    tl.store(seq_lens + request, context + fixed + drafts, mask=inside)


@triton.jit
def _lay_out(
    input_ids: tl.tensor, positions: tl.tensor, is_padding: tl.tensor, owners: tl.tensor,
    places: tl.tensor, bases: tl.tensor, masks: tl.tensor, sources: tl.tensor, pick_rows: tl.tensor,
    pick_requests: tl.tensor, query_start: tl.tensor, pick_start: tl.tensor, node_tokens: tl.tensor,
    node_parents: tl.tensor, node_depths: tl.tensor, node_ancestors: tl.tensor, requests: tl.tensor,
    tokens: tl.tensor, state_rows: tl.tensor, fixeds: tl.tensor, computed: tl.tensor,
    text: tl.tensor, text_stride: tl.tensor, STEPS: tl.constexpr, NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) * BLOCK >= tl.load(tokens):
        return
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, count = row < tl.load(tokens), tl.load(requests)
    request = request_of(query_start, count, row, STEPS)
    real = request < count
    start = tl.load(query_start + request)
    state = tl.load(state_rows + request, mask=real, other=0)
    context = tl.load(computed + state, mask=real, other=0)
    fixed = tl.load(fixeds + request, mask=real, other=0)
    place = context + row - start
    node = row - start - (fixed - 1)  # the last fixed token is the root
    draft = real & (node > 0)
    at = request * NODES + node

    given = tl.load(text + state.to(tl.int64) * text_stride + place, mask=real & ~draft, other=0)
    token = tl.where(draft, tl.load(node_tokens + at, mask=draft, other=0), given)
    position = tl.where(draft, context + tl.load(node_depths + at, mask=draft, other=0), place)
    parent = start + tl.load(node_parents + at, mask=draft, other=0)
    parent = tl.where(draft, parent, tl.where(real & (row > start), row - 1, -1))
    tl.store(input_ids + row, token, mask=inside)
    tl.store(positions + row, tl.where(real, position, 0), mask=inside)
    tl.store(is_padding + row, ~real, mask=inside)
    tl.store(owners + row, state, mask=inside)
    tl.store(places + row, tl.where(real, place, -1), mask=inside)
    tl.store(bases + row, tl.where(draft, context, tl.where(real, place + 1, 0)), mask=inside)
    tl.store(masks + row, tl.load(node_ancestors + at, mask=draft, other=0), mask=inside)
    tl.store(sources + row, parent, mask=inside)

    pick = tl.load(pick_start + request) + node
    tl.store(pick_rows + pick, row, mask=real & (node >= 0))
    tl.store(pick_requests + pick, request, mask=real & (node >= 0))
    unused = inside & (row >= tl.load(pick_start + count))
    tl.store(pick_rows + row, 0, mask=unused)
    tl.store(pick_requests + row, 0, mask=unused)


def lay_out(rows: Rows, picks: Picks, tree: Tree, batch: Batch) -> None:
    """`rows.source` is each row's parent in this pass, or -1 for a request's first."""
    _offsets[(1,)](
        rows.query_start, picks.start, rows.seq_lens, tree.verified, batch.tokens, batch.row,
        batch.fixed, batch.reach, batch.computed, batch.max_requests,
        triton.next_power_of_2(batch.max_requests),
    )  # fmt: skip
    _lay_out[(triton.cdiv(len(picks.row), BLOCK),)](
        rows.input_ids, rows.positions, rows.is_padding, rows.owner, rows.place, rows.base,
        rows.mask, rows.source, picks.row, picks.request, rows.query_start, picks.start,
        tree.token, tree.parent, tree.depth, tree.ancestors,
        batch.requests, batch.tokens, batch.row, batch.fixed, batch.computed, batch.text,
        batch.text.stride(0), batch.max_requests.bit_length(), NODES, BLOCK,
    )  # fmt: skip
