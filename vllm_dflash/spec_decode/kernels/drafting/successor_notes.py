"""Note the target's likeliest tokens at every verified row, rejected ones included.

One pass finds the largest logit of each group of tokens. A row's best KEPT tokens all lie in its
best KEPT groups, so only those are read again.

Several rows of a step may want one line of the table. They claim it in one launch and the earliest
writes it in the next, so that every tensor-parallel rank keeps the same table.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Tree
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.drafting.successor_table import (
    KEPT,
    LARGEST_LOGIT,
    ORDERS,
    SuccessorTable,
    keys_of,
)
from vllm_dflash.spec_decode.nodes import NODES

GROUP = 128
GROUPS_EACH = 64
DROPPED = tl.constexpr(float("-inf"))
NOWHERE = tl.constexpr(1 << 30)


class Verified(NamedTuple):
    """Some consecutive rows of `LogitsRows`, with the target's raw logits."""

    logits: Tensor  # [rows, vocabulary]
    request: Tensor
    node: Tensor
    cu_num_logits: Tensor


class Notes(NamedTuple):
    maxima: Tensor  # [rows, groups]
    tokens: Tensor  # [rows, KEPT]
    logits: Tensor
    keys: Tensor  # [rows, ORDERS]; 0 for no line


@triton.jit
def _read(
    logits: tl.tensor, stride: tl.tensor, row: tl.tensor, real: tl.tensor, ids: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`ids` is [rows, groups, GROUP]."""
    at = logits + row.to(tl.int64)[:, None, None] * stride + ids
    block = tl.load(at, real[:, None, None] & (ids < vocab_size), DROPPED).to(tl.float32)
    return tl.where(block > DROPPED, block, DROPPED)  # drops NaN


@triton.jit(do_not_specialize=["count"])
def _maxima(
    maxima: tl.tensor, logits: tl.tensor, stride: tl.tensor, count: tl.tensor, wanted: tl.tensor,
    VOCAB: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, EACH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(wanted) == 0:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    group = tl.program_id(1) * EACH + tl.arange(0, EACH)
    ids = group[None, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    best = tl.max(_read(logits, stride, row, row < count, ids, VOCAB), axis=2)
    tl.store(maxima + row[:, None] * GROUPS + group[None, :], best, (row < count)[:, None])


@triton.jit
def _best(values: tl.tensor, ids: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest KEPT of each row of `values`, and their ids. Of equals, the lower id is first."""
    rank = tl.arange(0, KEPT)[None, :]
    tops = tl.zeros((ROWS, KEPT), tl.float32)
    chosen = tl.zeros((ROWS, KEPT), tl.int32)
    for i in range(KEPT):
        top = tl.max(values, axis=1)[:, None]
        top_id = tl.min(tl.where(values == top, ids, NOWHERE), axis=1)[:, None]
        tops = tl.where(rank == i, top, tops)
        chosen = tl.where(rank == i, top_id, chosen)
        values = tl.where(ids == top_id, DROPPED, values)
    return tops, chosen


@triton.jit
def _step_back(
    tree: Tree, at: tl.tensor, text: tl.tensor, node: tl.tensor, pos: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token of a draft or, from the root on, at `pos`; then the node and position before it."""
    draft = real & (node > 0)
    given = tl.load(text + pos, real & (node == 0) & (pos >= 0), -1)
    token = tl.where(draft, tl.load(tree.token + at + node, draft, 0), given)
    return token, tl.load(tree.parent + at + node, draft, 0), tl.where(draft, pos, pos - 1)


@skippable
@triton.jit(do_not_specialize=["first", "count"])
def _claim(
    notes: Notes, table: SuccessorTable, rows: Verified, tree: Tree, batch: Batch,
    stride: tl.tensor, first: tl.tensor, count: tl.tensor, wanted: tl.tensor, ROWS: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, NODES: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(wanted) == 0:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    order = tl.arange(0, ORDERS)[None, :]
    inside = row < count
    real = inside & (first + row < tl.load(rows.cu_num_logits + tl.load(batch.num_reqs)))

    group = tl.arange(0, GROUPS)[None, :]
    used = real[:, None] & (group * GROUP < batch.vocab_size)
    tops, groups = _best(
        tl.load(notes.maxima + row[:, None] * GROUPS + group, used, DROPPED), group, ROWS
    )
    groups = tl.where(tops > DROPPED, groups, GROUPS)  # past the vocabulary
    ids = groups[:, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    block = _read(rows.logits, stride, row, real, ids, batch.vocab_size)
    tops, tokens = _best(
        tl.reshape(block, (ROWS, KEPT * GROUP)), tl.reshape(ids, (ROWS, KEPT * GROUP)), ROWS
    )
    out = row[:, None] * KEPT + tl.arange(0, KEPT)[None, :]
    tl.store(notes.tokens + out, tl.where(tops > DROPPED, tokens, -1), inside[:, None])
    tops = tl.minimum(tl.maximum(tops, -LARGEST_LOGIT), LARGEST_LOGIT)
    tl.store(notes.logits + out, tops.to(tl.float16), inside[:, None])

    request = tl.load(rows.request + row, real, 0)
    node = tl.load(rows.node + row, real, 0)
    req_idx = tl.load(batch.idx_mapping + request, real, 0).to(tl.int64)
    text = batch.all_token_ids + req_idx * batch.text_stride
    at = request * NODES
    pos = tl.load(batch.num_computed_tokens + req_idx) + tl.load(batch.num_fixed + request) - 1
    last, node, pos = _step_back(tree, at, text, node, pos, real)
    second, node, pos = _step_back(tree, at, text, node, pos, real)
    third, node, pos = _step_back(tree, at, text, node, pos, real)
    keys = keys_of(tl.load(table.scopes + req_idx), last, second, third)
    keys = tl.where(real[:, None] & (order > 0), keys, 0)
    entry = row[:, None] * ORDERS + order
    tl.store(notes.keys + entry, keys, inside[:, None])
    slot = keys & (table.slots - 1)
    tl.atomic_max(table.claims + slot, -entry + NOWHERE, mask=keys != 0, sem="relaxed")


@skippable
@triton.jit(do_not_specialize=["count"])
def _write(
    table: SuccessorTable, notes: Notes, count: tl.tensor,
    wanted: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(wanted) == 0:
        return
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rank = tl.arange(0, KEPT)[None, :]
    key = tl.load(notes.keys + entry, entry < count * ORDERS, 0)
    slot = key & (table.slots - 1)
    won = tl.load(table.claims + slot, key != 0, 0) == -entry + NOWHERE
    source = (entry // ORDERS)[:, None] * KEPT + rank
    line = slot[:, None] * KEPT
    tl.store(table.tokens + line + rank, tl.load(notes.tokens + source, won[:, None]), won[:, None])
    tl.store(table.logits + line + rank, tl.load(notes.logits + source, won[:, None]), won[:, None])
    tl.store(table.keys + slot, key, won)
    tl.debug_barrier()  # every thread has read the claim that one of them now clears
    tl.store(table.claims + slot, 0, won)


def note_successors(
    table: SuccessorTable, rows: Verified, first: int, tree: Tree, batch: Batch, wanted: Tensor
) -> None:
    """Before the step is committed. `first` is the index of the first of these rows.

    While `wanted` holds 0, every launch ends at once.
    """
    logits = rows.logits
    count = len(logits)
    vocab_size = batch.vocab_size
    used = triton.cdiv(vocab_size, GROUP)
    groups = triton.next_power_of_2(used)
    together = 1
    each = min(GROUPS_EACH, groups)
    if not logits.is_cuda:  # without a GPU, every program costs more than any of its work
        together = min(triton.next_power_of_2(count), 64, max(4096 // groups, 1))
        each = groups
    notes = Notes(
        logits.new_empty(count, groups, dtype=torch.float32),
        logits.new_empty(count, KEPT.value, dtype=torch.int32),
        logits.new_empty(count, KEPT.value, dtype=torch.float16),
        logits.new_empty(count, ORDERS.value, dtype=torch.int64),
    )
    programs = triton.cdiv(count, together)
    stride = logits.stride(0)
    _maxima[(programs, triton.cdiv(used, each))](
        maxima=notes.maxima,
        logits=logits,
        stride=stride,
        count=count,
        wanted=wanted,
        VOCAB=vocab_size,
        ROWS=together,
        GROUPS=groups,
        EACH=each,
        GROUP=GROUP,
    )
    _claim[(programs,)](
        notes=notes,
        table=table,
        rows=rows,
        tree=tree,
        batch=batch,
        stride=stride,
        first=first,
        count=count,
        wanted=wanted,
        ROWS=together,
        GROUPS=groups,
        GROUP=GROUP,
        NODES=NODES,
        num_warps=2,
    )
    _write[(triton.cdiv(count * ORDERS.value, 128),)](
        table=table,
        notes=notes,
        count=count,
        wanted=wanted,
        BLOCK=128,
    )
