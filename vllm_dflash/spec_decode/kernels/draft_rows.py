"""Lay out the rows of a drafter's forward passes."""

from torch import Tensor
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Pool, Rows, Verdict
from vllm_dflash.spec_decode.kernels.paging import request_of
from vllm_dflash.spec_decode.shapes import NODES, POOL

BLOCK = 256


def _outputs(rows: Rows) -> tuple[Tensor, ...]:
    return rows.input_ids, rows.positions, rows.owner, rows.place, rows.base, rows.mask, rows.source


@triton.jit(do_not_specialize=["count"])
def _context_rows(
    input_ids: tl.tensor, positions: tl.tensor, owners: tl.tensor, places: tl.tensor,
    bases: tl.tensor, masks: tl.tensor, sources: tl.tensor, lasts: tl.tensor,
    query_start: tl.tensor, count: tl.tensor, requests: tl.tensor, tree: tl.tensor,
    state_rows: tl.tensor, fixeds: tl.tensor, computed: tl.tensor, text: tl.tensor,
    text_stride: tl.tensor, num_sampled: tl.tensor, paths: tl.tensor, vocab: tl.tensor,
    nowhere: tl.tensor, STEPS: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    request = request_of(query_start, tl.load(requests), row, STEPS)
    real = request < tl.load(requests)
    start = tl.load(query_start + request)
    state = tl.load(state_rows + request, mask=real, other=0)
    accepted = tl.maximum(tl.load(num_sampled + request, mask=real, other=0) - 1, 0)
    kept = tl.load(fixeds + request, mask=real, other=0) + accepted
    index = row - start
    real &= index < kept
    place = tl.load(computed + state) - kept + index
    moved = real & (accepted > 0) & (tl.load(tree) != 0)
    node = tl.where(moved, tl.load(paths + request * NODES + index, mask=moved, other=0), index)
    following = tl.load(text + state.to(tl.int64) * text_stride + place + 1, mask=real, other=0)
    tl.store(input_ids + row, tl.minimum(tl.maximum(following, 0), vocab - 1), mask=inside)
    tl.store(positions + row, tl.where(real, place, 0), mask=inside)
    tl.store(owners + row, state, mask=inside)
    tl.store(places + row, tl.where(real, place, -1), mask=inside)
    tl.store(bases + row, tl.where(real, place + 1, 0), mask=inside)
    tl.store(masks + row, 0, mask=inside)
    tl.store(sources + row, tl.where(real, start + node, 0), mask=inside)
    if lasts is not None:
        tl.store(lasts + row, tl.where(real & (index == kept - 1), state, nowhere), mask=inside)


def context_rows(
    rows: Rows,
    query_start: Tensor,
    tokens: int,
    batch: Batch,
    verdict: Verdict,
    lasts: Tensor | None = None,
) -> None:
    """The tokens that a step committed, where the target's pass had each request's rows.

    A row's input is the token after it, and its source is the target's row. `lasts` gets the
    state row at each request's last token, and `max_requests` elsewhere.
    """
    _context_rows[(triton.cdiv(tokens, BLOCK),)](
        *_outputs(rows), lasts, query_start, tokens, batch.requests, batch.tree, batch.row,
        batch.fixed, batch.computed, batch.text, batch.text.stride(0), verdict.num_sampled,
        verdict.path, batch.vocab_size, batch.max_requests, batch.max_requests.bit_length(),
        NODES, BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "each", "level"])
def _draft_rows(
    input_ids: tl.tensor, positions: tl.tensor, owners: tl.tensor, places: tl.tensor,
    bases: tl.tensor, masks: tl.tensor, sources: tl.tensor, query_start: tl.tensor,
    count: tl.tensor, each: tl.tensor, state_rows: tl.tensor, reaches: tl.tensor,
    computed: tl.tensor, text: tl.tensor, text_stride: tl.tensor, max_len: tl.tensor,
    pool_tokens: tl.tensor, pool_parents: tl.tensor, level: tl.tensor, MASK_TOKEN: tl.constexpr,
    POOL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    request, index = row // each, row % each
    real = tl.load(reaches + request, mask=inside, other=0) > 0
    state = tl.load(state_rows + request, mask=real, other=0)
    context, limit = tl.load(computed + state), tl.load(max_len)
    mask = tl.zeros((BLOCK,), tl.int64)
    if pool_tokens is None:
        at = text + state.to(tl.int64) * text_stride + context
        token = tl.load(at, mask=real & (index == 0), other=MASK_TOKEN)
        position, place = context + index, context + index
        base, source = tl.minimum(context + each, limit), state
    else:
        node = level * each + index
        token = tl.load(pool_tokens + request * POOL + node, mask=real, other=0)
        position, place, base = context + level, context + node, context
        above = tl.load(pool_parents + request * POOL + node, mask=real, other=0) % each
        source = tl.where(level == 0, state, request * each + above)
        for _ in range(level + 1):
            mask |= tl.full((BLOCK,), 1, tl.int64) << node.to(tl.int64)
            node = tl.load(pool_parents + request * POOL + node, mask=real, other=0)
    tl.store(input_ids + row, token, mask=inside)
    tl.store(positions + row, tl.where(real, tl.minimum(position, limit - 1), 0), mask=inside)
    tl.store(owners + row, state, mask=inside)
    tl.store(places + row, tl.where(real & (place < limit), place, -1), mask=inside)
    tl.store(bases + row, tl.where(real, base, 0), mask=inside)
    tl.store(masks + row, tl.where(real, mask, 0), mask=inside)
    tl.store(sources + row, tl.where(real, source, 0), mask=inside)
    tl.store(query_start + request + 1, row + 1, mask=inside & (index == each - 1))


def _launch(
    rows: Rows, batch: Batch, requests: int, each: int, pool: Pool | None, level: int, mask: int
) -> None:
    _draft_rows[(triton.cdiv(requests * each, BLOCK),)](
        *_outputs(rows), rows.query_start, requests * each, each, batch.row, batch.reach,
        batch.computed, batch.text, batch.text.stride(0), batch.max_len,
        pool and pool.token, pool and pool.parent, level, mask, POOL, BLOCK,
    )  # fmt: skip


def block_rows(rows: Rows, batch: Batch, requests: int, queries: int, mask_token: int) -> None:
    """The last sampled token, then masks, all of which see each other."""
    _launch(rows, batch, requests, queries, None, 0, mask_token)


def level_rows(rows: Rows, batch: Batch, requests: int, pool: Pool, level: int, beam: int) -> None:
    """The pool's nodes at `level`, each seeing its ancestors.

    A row's source is its parent's row in the pass before or, at level 0, its state row.
    """
    _launch(rows, batch, requests, beam, pool, level, 0)
