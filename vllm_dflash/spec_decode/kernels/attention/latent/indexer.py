"""Sparse attention's indexer for `Rows`: each row scores the keys that it sees, and no others.

A page of the indexer's cache holds its tokens' FP8 keys, then a float32 scale for each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.compat import current_platform, tl, triton
from vllm_dflash.spec_decode.buffers import PageTable, Rows
from vllm_dflash.spec_decode.kernels.attention.heads import MIN_BLOCK

SCALE_BYTES = 4
PROGRAMS = 8  # for each multiprocessor
COLUMNS = 128  # of one matrix product: every head of a few rows


class IndexerCache(NamedTuple):
    """Views of one cache, as bytes."""

    keys: Tensor  # [pages, 1, page size, key size]
    scales: Tensor  # [pages, 1, page size, 4]

    @classmethod
    def of(cls, cache: Tensor) -> "IndexerCache":
        pages, page, width = cache.shape
        parts = cache.view(pages, -1).tensor_split([page * (width - SCALE_BYTES)], dim=1)
        return cls(*(part.view(pages, 1, page, -1) for part in parts))


@triton.jit
def _sees(key: tl.tensor, base: tl.tensor, mask: tl.tensor) -> tl.tensor:
    bit = key - base
    return (bit < 0) | ((bit < 64) & ((mask >> (bit & 63)).to(tl.int32) & 1 != 0))


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def _score(
    scores: tl.tensor, scores_stride: tl.tensor, lengths: tl.tensor, query: tl.tensor,
    weights: tl.tensor, keys: tl.tensor, scales: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, rows: Rows, idx_mapping: tl.tensor, first_row: tl.tensor,
    num_rows: tl.tensor, GROUP: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr,
    SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_BYTES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Scores `GROUP` adjacent rows. Those of one request share a single pass over its keys."""
    member = tl.arange(0, GROUP)
    index = tl.program_id(0) * GROUP + member
    exists = index < num_rows
    base = tl.load(rows.base + first_row + index, exists, 0)
    mask = tl.load(rows.mask + first_row + index, exists, 0)
    request = tl.load(rows.request + first_row + index, exists, 0)
    length = tl.load(rows.cache_pos + first_row + index, (base > 0) | (mask != 0), -1) + 1
    if tl.program_id(1) == 0:
        tl.store(lengths + index, length, exists)
    if tl.program_id(1) * PAGE >= tl.max(length):
        return
    column = tl.program_id(0) * GROUP * LANES + tl.arange(0, GROUP * LANES)
    is_head = (column < num_rows * LANES) & (column % LANES < HEADS)
    head = (first_row + column // LANES) * HEADS + column % LANES
    dim = tl.arange(0, SIZE)
    offset = tl.arange(0, PAGE)
    q = tl.load(query + head[None, :] * SIZE + dim[:, None], is_head[None, :], 0.0)
    weight = tl.load(weights + head, is_head, 0.0).to(tl.float32)
    scores += index.to(tl.int64)[None, :] * scores_stride
    while tl.max(length) > 0:
        owner = tl.max(tl.where(length > 0, request, 0))
        own_length = tl.where(request == owner, length, 0)
        length -= own_length
        blocks = table + tl.load(idx_mapping + owner).to(tl.int64) * table_stride
        for start in tl.range(
            tl.program_id(1) * PAGE, tl.max(own_length), tl.num_programs(1) * PAGE, num_stages=5
        ):
            page = tl.load(blocks + start // BLOCK_SIZE).to(tl.int64) * (BLOCK_SIZE // PAGE)
            page += start % BLOCK_SIZE // PAGE
            # What lies past a length may be any bytes, but it spoils only scores that are dropped.
            k = tl.load(keys + page * PAGE_BYTES + offset[:, None] * SIZE + dim[None, :])
            scale = tl.load(scales + page * (PAGE_BYTES // 4) + offset)
            by_head = tl.maximum(tl.dot(k, q), 0.0) * weight[None, :]
            score = tl.sum(tl.reshape(by_head, (PAGE, GROUP, LANES)), axis=2) * scale[:, None]
            key = (start + offset)[:, None]
            score = tl.where(_sees(key, base[None, :], mask[None, :]), score, float("-inf"))
            tl.store(scores + key, score, key < own_length[None, :])


def score_keys(
    scores: Tensor,  # [some rows, at least the longest length]
    first_row: int,
    query: Tensor,  # [tokens, heads, key size], in FP8
    weights: Tensor,  # [tokens, heads], with the query's scales
    cache: IndexerCache,
    table: PageTable,
    rows: Rows,
    idx_mapping: Tensor,
) -> Tensor:
    """By `cache_pos`, up to each row's own. Returns those lengths, [rows, 1]."""
    _, heads, size = query.shape
    page = cache.keys.shape[2]
    lengths = rows.base.new_empty(len(scores), 1)
    programs = PROGRAMS * current_platform.num_compute_units(scores.device.index)
    lanes = max(triton.next_power_of_2(heads), MIN_BLOCK)
    group = max(COLUMNS // lanes, 1)
    groups = triton.cdiv(len(scores), group)
    splits = min(triton.cdiv(programs, groups), triton.cdiv(scores.shape[1], page))
    _score[(groups, splits)](
        scores=scores, scores_stride=scores.stride(0), lengths=lengths, query=query.contiguous(),
        weights=weights.contiguous(), keys=cache.keys.view(query.dtype),
        scales=cache.scales.view(torch.float32), table=table.blocks,
        table_stride=table.blocks.stride(0), rows=rows, idx_mapping=idx_mapping,
        first_row=first_row, num_rows=len(scores), GROUP=group, HEADS=heads, LANES=lanes,
        SIZE=size, PAGE=page, PAGE_BYTES=cache.keys.stride(0), BLOCK_SIZE=table.block_size,
    )  # fmt: skip
    return lengths


@triton.jit
def _drop_unseen(
    chosen: tl.tensor, stride: tl.tensor, rows: Rows, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    chosen += row * stride + column
    key = tl.load(chosen, column < COUNT, -1)
    seen = _sees(key, tl.load(rows.base + row), tl.load(rows.mask + row))
    tl.store(chosen, -1, (column < COUNT) & ~seen)


def drop_unseen(chosen: Tensor, rows: Rows) -> None:
    """A row that sees fewer keys than it may choose is given others too. They become -1."""
    count = chosen.shape[1]
    _drop_unseen[(len(chosen),)](
        chosen=chosen, stride=chosen.stride(0), rows=rows, COUNT=count,
        BLOCK=triton.next_power_of_2(count),
    )  # fmt: skip
