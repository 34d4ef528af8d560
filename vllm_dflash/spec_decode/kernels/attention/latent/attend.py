"""Paged latent attention for `Rows`.

A token's cache entry is its latent, then its rotary key. The whole entry is every head's key, and
the latent is also the value, so each entry is loaded once. Tiles, splits and the online softmax
are those of `attention/attend.py`, but every product is transposed: keys and value dimensions run
down the rows. Hopper's matrix units want 64 rows, and the sums of 64 lanes of 512 values would
not fit the registers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.compat import current_platform, tl, triton
from vllm_dflash.spec_decode.buffers import PageTable
from vllm_dflash.spec_decode.kernels.attention.attend import FAR, Context
from vllm_dflash.spec_decode.kernels.attention.heads import load_cached
from vllm_dflash.spec_decode.kernels.attention.parts import LOG2_E, join
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass, Tiles, read_entry
from vllm_dflash.spec_decode.kernels.background import skippable


class Query(NamedTuple):
    """Both parts are [tokens, heads, size]. The first is already projected onto the latents."""

    latent: Tensor
    rope: Tensor


class Scales(NamedTuple):
    softmax: float
    # What FP8 queries and entries were divided by.
    query: Tensor | None = None
    cache: Tensor | None = None


@skippable
@triton.jit(do_not_specialize=["lse_stride"])
def _attend_latent(
    out: tl.tensor, out_stride: tl.tensor, q_latent: tl.tensor, q_latent_stride: tl.tensor,
    q_latent_head_stride: tl.tensor, q_rope: tl.tensor, q_rope_stride: tl.tensor,
    q_rope_head_stride: tl.tensor, cache: tl.tensor, table: tl.tensor, table_stride: tl.tensor,
    entries: tl.tensor, arrivals: tl.tensor, partials: tl.tensor, positions: tl.tensor,
    cache_positions: tl.tensor, bases: tl.tensor, masks: tl.tensor, window: tl.tensor,
    scale: tl.tensor, q_descale: tl.tensor, kv_descale: tl.tensor, context_lse: tl.tensor,
    lse_stride: tl.tensor, context_lens: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr,
    ROPE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, SPLIT_KEYS: tl.constexpr, EARLY: tl.constexpr, FLOAT16: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0)
    first, last, req_idx, split, planned_splits = read_entry(entries, entry)
    if first >= last:
        return
    lane = tl.arange(0, BLOCK_M)
    live = first + lane < last
    row = (first + lane) // HEADS
    head = (first + lane) % HEADS

    # Each lane sees some of the keys from `key_start` up to `key_end`.
    base = tl.load(bases + row, live, 0)
    mask = tl.load(masks + row, live, 0)
    key_end = tl.maximum(base, tl.load(cache_positions + row, live, -1) + 1)
    key_end = tl.where((base > 0) | (mask != 0), key_end, 0)
    key_start = tl.zeros((BLOCK_M,), tl.int32)
    if window is not None:
        position = tl.load(positions + row, live, 0).to(tl.int32)
        key_start = tl.maximum(position - tl.load(window) + 1, 0)

    # The tile reads those from `lo` up to `hi`, and this program its share of their blocks.
    hi = tl.max(key_end)
    lo = tl.minimum(tl.min(tl.where(key_end > 0, key_start, FAR)), hi)
    if context_lse is not None:
        lo = tl.load(context_lens + req_idx)
        key_start = tl.maximum(key_start, lo)
    splits = tl.minimum(planned_splits, tl.maximum((hi - lo) // SPLIT_KEYS, 1))
    if split >= splits:
        return
    share = tl.cdiv(tl.cdiv(hi, BLOCK_N) - lo // BLOCK_N, splits)
    begin = lo // BLOCK_N + split * share
    end = tl.minimum(begin + share, tl.cdiv(hi, BLOCK_N))
    # Between these every lane sees every key, so most blocks need no mask.
    unmasked_start = tl.max(tl.where(key_end > 0, key_start, 0))
    unmasked_end = tl.min(tl.where(key_end > 0, base, FAR))

    # The block table is read one iteration ahead, so that loading entries overlaps the products.
    block_table = table + req_idx.to(tl.int64) * table_stride
    last_key = tl.maximum(hi - 1, 0)
    offset = tl.arange(0, BLOCK_N)
    lookup = 0 if PAGE % BLOCK_N == 0 else offset  # one look-up serves keys that share a page
    next_key = tl.minimum(begin * BLOCK_N + lookup, last_key)
    next_block = tl.load(block_table + next_key.to(tl.uint32) // BLOCK_SIZE)

    if EARLY:  # up to here, read only what was written before `plan_tiles` returned
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    dtype: tl.constexpr = tl.float16 if FLOAT16 else out.dtype.element_ty
    dim = tl.arange(0, RANK)
    rope_dim = tl.arange(0, ROPE)
    q_latent += row.to(tl.int64) * q_latent_stride + head.to(tl.int64) * q_latent_head_stride
    q_rope += row.to(tl.int64) * q_rope_stride + head.to(tl.int64) * q_rope_head_stride
    q = load_cached(q_latent[None, :] + dim[:, None], live[None, :], dtype)
    q_tail = load_cached(q_rope[None, :] + rope_dim[:, None], live[None, :], dtype)
    scale *= LOG2_E
    if q_descale is not None:
        scale *= tl.load(q_descale)
    if kv_descale is not None:
        scale *= tl.load(kv_descale)

    out = (out + row.to(tl.int64) * out_stride + head * RANK)[None, :] + dim[:, None]
    m_i = tl.full((BLOCK_M,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((RANK, BLOCK_M), tl.float32)
    if context_lse is not None:  # carry on from another kernel's result
        begun = live & (lo > 0) & (split == 0)
        m_i = tl.load(context_lse + head * lse_stride + row, begun, -1e30) * LOG2_E
        l_i = begun.to(tl.float32)
        acc = tl.load(out, begun[None, :], 0.0).to(tl.float32)
    for start in range(begin * BLOCK_N, end * BLOCK_N, BLOCK_N):
        key = start + offset
        wanted = ((key - lo).to(tl.uint32) < (hi - lo).to(tl.uint32))[:, None]
        block = next_block.to(tl.int64)
        next_key = tl.minimum(start + lookup + BLOCK_N, last_key)
        next_block = tl.load(block_table + next_key.to(tl.uint32) // BLOCK_SIZE)
        within = tl.cast(start + lookup, tl.uint32) % BLOCK_SIZE
        kv = cache + (within // PAGE).to(tl.int64) * PAGE_STRIDE + within % PAGE * TOKEN_STRIDE
        kv += block * (BLOCK_STRIDE // PAGE * PAGE_STRIDE)
        kv = (kv + (offset - lookup) * TOKEN_STRIDE)[:, None]
        latents = load_cached(kv + dim[None, :], wanted, dtype)
        k_tail = load_cached(kv + RANK + rope_dim[None, :], wanted, dtype)
        # Scaled apart: if one product fed the other, Triton would repeat it on every warp group.
        qk = tl.dot(latents, q, input_precision="ieee") * scale
        qk += tl.dot(k_tail, q_tail, input_precision="ieee") * scale
        if (start < unmasked_start) | (start + BLOCK_N > unmasked_end):
            bit = key[:, None] - base[None, :]
            seen = (bit < 0) | ((mask[None, :] >> (bit & 63)).to(tl.int32) & 1 != 0)
            seen &= (key[:, None] >= key_start[None, :]) & (key[:, None] < key_end[None, :])
            qk = tl.where(seen, qk, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(qk, axis=0))
        p = tl.exp2(qk - m_new[None, :])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, axis=0)
        acc = tl.dot(tl.trans(latents), p.to(dtype), acc * alpha[None, :], input_precision="ieee")
        m_i = m_new

    if splits > 1:  # store this program's part, as `parts.py` lays it out
        part = partials + entry * (BLOCK_M * (RANK + 2))
        tl.store(part + lane[None, :] * RANK + dim[:, None], acc)
        tl.store(part + BLOCK_M * RANK + lane, m_i)
        tl.store(part + BLOCK_M * (RANK + 1) + lane, l_i)
        tl.store(arrivals + entry - split, splits)
        return
    weight = 1 / tl.where(l_i > 0, l_i, 1.0)
    if kv_descale is not None:
        weight *= tl.load(kv_descale)
    tl.store(out, acc * weight[None, :], mask=live[None, :])


def attend_latent(
    out: Tensor,  # [tokens, heads, rank]
    query: Query,
    cache: Tensor,  # [pages, page size, rank + rotary size]
    table: PageTable,
    attn_pass: Pass,
    tiles: Tiles,
    scales: Scales,
    context: Context | None = None,
) -> None:
    """A row with no `base` and no `mask` attends to nothing, and its output is of no use."""
    _, heads, rank = out.shape
    tuning = tiles.tuning
    rows = attn_pass.rows
    lse, lengths = context or (None, None)
    partials = out.new_empty(tiles.splittable, tuning.block_m, rank + 2, dtype=torch.float32)
    early = out.is_cuda and current_platform.is_arch_support_pdl()
    options = {"launch_pdl": True} if early else {}  # Triton's AMD back end rejects the name
    _attend_latent[(len(tiles.entries),)](
        out=out, out_stride=out.stride(0),
        q_latent=query.latent, q_latent_stride=query.latent.stride(0),
        q_latent_head_stride=query.latent.stride(1),
        q_rope=query.rope, q_rope_stride=query.rope.stride(0),
        q_rope_head_stride=query.rope.stride(1),
        cache=cache, table=table.blocks, table_stride=table.blocks.stride(0),
        entries=tiles.entries, arrivals=tiles.arrivals, partials=partials,
        positions=rows.positions, cache_positions=rows.cache_pos, bases=rows.base, masks=rows.mask,
        window=attn_pass.window, scale=scales.softmax,
        q_descale=scales.query, kv_descale=scales.cache,
        context_lse=lse, lse_stride=0 if lse is None else lse.stride(0), context_lens=lengths,
        HEADS=heads, RANK=rank, ROPE=query.rope.shape[2],
        PAGE=cache.shape[1], PAGE_STRIDE=cache.stride(0), TOKEN_STRIDE=cache.stride(1),
        BLOCK_SIZE=table.block_size, BLOCK_STRIDE=table.block_stride,
        BLOCK_M=tuning.block_m, BLOCK_N=tuning.block_n, SPLIT_KEYS=tuning.split_keys,
        EARLY=early, FLOAT16=cache.element_size() == 1 and out.element_size() == 2,
        num_warps=tuning.warps, num_stages=tuning.stages, **options,
    )  # fmt: skip
    if tiles.splittable > 1:
        join(out, partials, tiles, None, scales.cache, options)
