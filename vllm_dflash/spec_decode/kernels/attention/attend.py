"""Paged attention for `Rows`: prompts, trees and two-way blocks in one launch.

Each program takes one tile of `tiles.py`, and runs FlashAttention's online softmax over its keys.
For each lane, `m_i` is the largest score so far, `l_i` the sum of the weights, and `acc` the
weighted sum of the values. Scores are in base 2.

Where a tile's keys are split over several programs, the last to finish merges their parts or, for
large tiles, a second launch does. From Hopper on, a launch starts early (programmatic dependent
launch): it reads its rows while the kernel before it still runs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dflash.compat import current_platform, tl, triton
from vllm_dflash.spec_decode.buffers import PageTable
from vllm_dflash.spec_decode.kernels.attention.heads import Heads, load_cached
from vllm_dflash.spec_decode.kernels.attention.parts import LOG2_E, join, merge, normalised
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass, Tiles, read_entry
from vllm_dflash.spec_decode.kernels.background import skippable

FAR = tl.constexpr(1 << 30)  # beyond any position


class Context(NamedTuple):
    """Says that `out` already holds each row's attention over its request's first tokens."""

    lse: Tensor  # [heads, tokens]: the log of each row's sum of weights
    lengths: Tensor  # by `req_idx`


class Layer(NamedTuple):
    """What a layer's scores depend on, beside its queries and keys."""

    scale: float
    window: int = 0  # 0 for none
    softcap: float = 0.0
    causal: bool = False  # a row sees nothing past its own `cache_pos`
    sinks: Tensor | None = None
    # Of FP8 queries, keys and values: each has one element, or one for every K/V head.
    descales: tuple[Tensor | None, ...] = (None, None, None)


@skippable
@triton.jit(do_not_specialize=["lse_stride"])
def _attend(
    out: tl.tensor, out_stride: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    query_head_stride: tl.tensor, cache: tl.tensor, head_stride: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, entries: tl.tensor, arrivals: tl.tensor, partials: tl.tensor,
    positions: tl.tensor, cache_positions: tl.tensor, bases: tl.tensor, masks: tl.tensor,
    shared_window: tl.tensor, scale: tl.tensor, sinks: tl.tensor, q_descale: tl.tensor,
    k_descale: tl.tensor, v_descale: tl.tensor, context_lse: tl.tensor, lse_stride: tl.tensor,
    context_lens: tl.tensor, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, K_BLOCK: tl.constexpr,
    K_TAIL: tl.constexpr, V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    SPLIT_KEYS: tl.constexpr, JOIN_APART: tl.constexpr, EARLY: tl.constexpr,
    FLOAT16: tl.constexpr, Q_SCALES: tl.constexpr, K_SCALES: tl.constexpr, V_SCALES: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    first, last, req_idx, split, planned_splits = read_entry(entries, entry)
    if first >= last:
        return
    lane = tl.arange(0, BLOCK_M)
    live = first + lane < last
    row = (first + lane) // GROUP
    q_head = head * GROUP + (first + lane) % GROUP

    # Each lane sees some of the keys from `key_start` up to `key_end`.
    cache_pos = tl.load(cache_positions + row, live, -1)
    base = tl.load(bases + row, live, 0)
    mask = tl.load(masks + row, live, 0)[:, None]
    if CAUSAL:
        base = tl.minimum(base, cache_pos + 1)
    window = WINDOW if WINDOW > 0 else FAR
    if shared_window is not None:
        window = tl.minimum(window, tl.load(shared_window))
    key_start = tl.maximum(tl.load(positions + row, live, 0).to(tl.int32) - window + 1, 0)
    key_end = tl.maximum(base, cache_pos + 1)

    # The tile reads those from `lo` up to `hi`, and this program its share of their blocks.
    hi = tl.max(key_end)
    lo = tl.minimum(tl.min(tl.where(key_end > 0, key_start, FAR)), hi)
    if context_lse is not None:
        lo = tl.load(context_lens + req_idx)
        key_start = tl.maximum(key_start, lo)
    splits = tl.minimum(planned_splits, tl.maximum((hi - lo) // SPLIT_KEYS, 1))
    if split >= splits:
        return
    begin = lo // BLOCK_N
    end = tl.cdiv(hi, BLOCK_N)
    if splits > 1:
        share = tl.cdiv(end - begin, splits)
        begin += split * share
        end = tl.minimum(begin + share, end)
    # Between these every lane sees every key, so most blocks need no mask.
    unmasked_start = tl.max(tl.where(key_end > 0, key_start, 0))
    unmasked_end = tl.min(tl.where(key_end > 0, base, FAR))

    # The block table is read one iteration ahead, so that loading K and V overlaps the products.
    block_table = table + req_idx.to(tl.int64) * table_stride
    last_key = tl.maximum(hi - 1, 0)
    offset = tl.arange(0, BLOCK_N)
    lookup = 0 if PAGE % BLOCK_N == 0 else offset  # one look-up serves keys that share a page
    next_key = tl.minimum(begin * BLOCK_N + lookup, last_key)
    next_block = tl.load(block_table + next_key.to(tl.uint32) // BLOCK_SIZE)

    if EARLY:  # up to here, read only what was written before `plan_tiles` returned
        tl.extra.cuda.gdc_wait()
        if JOIN_APART:
            tl.extra.cuda.gdc_launch_dependents()
    dtype: tl.constexpr = tl.float16 if FLOAT16 else out.dtype.element_ty
    k_dim = tl.arange(0, K_BLOCK)[None, :]
    v_dim = tl.arange(0, V_BLOCK)[None, :]
    query += row[:, None].to(tl.int64) * query_stride + q_head[:, None] * query_head_stride
    q = tl.load(query + k_dim, live[:, None] & (k_dim < K_SIZE), 0.0).to(dtype)
    if K_TAIL > 0:
        tail_dim = K_BLOCK + tl.arange(0, K_TAIL)[None, :]
        q_tail = tl.load(query + tail_dim, live[:, None] & (tail_dim < K_SIZE), 0.0).to(dtype)
    scale *= 2 / SOFTCAP if SOFTCAP > 0 else LOG2_E
    if q_descale is not None:
        scale *= tl.load(q_descale + head % Q_SCALES)
    if k_descale is not None:
        scale *= tl.load(k_descale + head % K_SCALES)
    qk_scale = SOFTCAP * LOG2_E if SOFTCAP > 0 else scale  # applied last, in one multiply-add

    cache += head.to(tl.int64) * head_stride
    out += row[:, None].to(tl.int64) * out_stride + q_head[:, None] * V_SIZE + v_dim
    m_i = tl.full((BLOCK_M,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, V_BLOCK), tl.float32)
    if context_lse is not None:  # carry on from another kernel's result
        begun = live & (lo > 0) & (split == 0)
        m_i = tl.load(context_lse + q_head * lse_stride + row, begun, -1e30) * LOG2_E
        l_i = begun.to(tl.float32)
        acc = tl.load(out, begun[:, None] & (v_dim < V_SIZE), 0.0).to(tl.float32)
    for start in range(begin * BLOCK_N, end * BLOCK_N, BLOCK_N):
        key = start + offset
        # Unsigned arithmetic and constant strides: else addresses are half of the loop's work.
        wanted = ((key - lo).to(tl.uint32) < (hi - lo).to(tl.uint32))[:, None]
        block = next_block.to(tl.int64)
        next_key = tl.minimum(start + lookup + BLOCK_N, last_key)
        next_block = tl.load(block_table + next_key.to(tl.uint32) // BLOCK_SIZE)
        within = tl.cast(start + lookup, tl.uint32) % BLOCK_SIZE
        in_page = within % PAGE * TOKEN_STRIDE
        if TOKEN_STRIDE % 16 != 0:  # Triton would take each entry to be aligned as the first is
            in_page = tl.multiple_of(in_page, TOKEN_STRIDE & -TOKEN_STRIDE)
        kv = cache + (within // PAGE).to(tl.int64) * PAGE_STRIDE + in_page
        kv += block * (BLOCK_STRIDE // PAGE * PAGE_STRIDE)
        kv = (kv + (offset - lookup) * TOKEN_STRIDE)[:, None]
        k = load_cached(kv + k_dim, wanted & (k_dim < K_SIZE), dtype)
        v = load_cached(kv + K_SIZE + v_dim, wanted & (v_dim < V_SIZE), dtype)
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        if K_TAIL > 0:
            k_tail = load_cached(kv + tail_dim, wanted & (tail_dim < K_SIZE), dtype)
            qk = tl.dot(q_tail, tl.trans(k_tail), qk, input_precision="ieee")
        if SOFTCAP > 0:
            qk = 2 * tl.sigmoid(qk * scale) - 1  # tanh
        if (start < unmasked_start) | (start + BLOCK_N > unmasked_end):
            bit = key[None, :] - base[:, None]
            seen = (bit < 0) | ((mask >> (bit & 63)).to(tl.int32) & 1 != 0)
            seen &= (key[None, :] >= key_start[:, None]) & (key[None, :] < key_end[:, None])
            qk = tl.where(seen, qk, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(qk, axis=1) * qk_scale)
        p = tl.exp2(qk * qk_scale - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, axis=1)
        acc = tl.dot(p.to(dtype), v, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new

    if splits > 1:  # store this program's part, as `parts.py` lays it out
        PART: tl.constexpr = BLOCK_M * (V_BLOCK + 2)
        first_program = (entry - split) * HEADS + head  # of this tile
        part = partials + tl.program_id(0) * PART
        tl.store(part + lane[:, None] * V_BLOCK + v_dim, acc)
        tl.store(part + BLOCK_M * V_BLOCK + lane, m_i)
        tl.store(part + BLOCK_M * (V_BLOCK + 1) + lane, l_i)
        if JOIN_APART:
            tl.store(arrivals + first_program, splits)
            return
        tl.debug_barrier()
        if tl.atomic_add(arrivals + first_program, 1, sem="acq_rel") != splits - 1:
            return
        tl.store(arrivals + first_program, 0)  # for the next layer
        parts = partials + first_program * PART
        acc, m_i, l_i = merge(parts, HEADS * PART, splits, BLOCK_M, V_BLOCK)

    acc = normalised(acc, m_i, l_i, sinks, q_head, v_descale, head % V_SCALES)
    tl.store(out, acc, mask=live[:, None] & (v_dim < V_SIZE))


def heads_of(out: Tensor, query: Tensor, cache: Tensor) -> Heads:
    """Of the tensors that `attend` takes."""
    num_kv_heads = cache.shape[1]
    return Heads(num_kv_heads, query.shape[1] // num_kv_heads, query.shape[2], out.shape[2])


def attend(
    out: Tensor,  # [tokens, heads, value size]
    query: Tensor,  # [tokens, heads, key size]
    cache: Tensor,  # [pages, K/V heads, page size, key size + value size]
    table: PageTable,
    attn_pass: Pass,
    tiles: Tiles,
    layer: Layer,
    context: Context | None = None,
) -> None:
    heads = heads_of(out, query, cache)
    k_block, k_tail = heads.k_blocks
    tuning = tiles.tuning
    rows = attn_pass.rows
    lse, lengths = context or (None, None)
    q_descale, k_descale, v_descale = layer.descales
    q_scales, k_scales, v_scales = (1 if x is None else x.numel() for x in layer.descales)
    num_parts = tiles.splittable * heads.num_kv_heads
    partials = out.new_empty(num_parts, tuning.block_m, heads.v_block + 2, dtype=torch.float32)
    early = out.is_cuda and current_platform.is_arch_support_pdl()
    options = {"launch_pdl": True} if early else {}  # Triton's AMD back end rejects the name
    # One instruction widens FP8 to float16. Going on to bfloat16 would take two slow ones more.
    float16 = cache.element_size() == 1 and out.element_size() == 2
    _attend[(len(tiles.entries) * heads.num_kv_heads,)](
        out=out, out_stride=out.stride(0),
        query=query, query_stride=query.stride(0), query_head_stride=query.stride(1),
        cache=cache, head_stride=cache.stride(1),
        table=table.blocks, table_stride=table.blocks.stride(0),
        entries=tiles.entries, arrivals=tiles.arrivals, partials=partials,
        positions=rows.positions, cache_positions=rows.cache_pos, bases=rows.base, masks=rows.mask,
        shared_window=attn_pass.window, scale=layer.scale, sinks=layer.sinks,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        context_lse=lse, lse_stride=0 if lse is None else lse.stride(0), context_lens=lengths,
        WINDOW=layer.window, SOFTCAP=layer.softcap, CAUSAL=layer.causal,
        HEADS=heads.num_kv_heads, GROUP=heads.group,
        K_SIZE=heads.k_size, K_BLOCK=k_block, K_TAIL=k_tail,
        V_SIZE=heads.v_size, V_BLOCK=heads.v_block,
        PAGE=cache.shape[2], PAGE_STRIDE=cache.stride(0), TOKEN_STRIDE=cache.stride(2),
        BLOCK_SIZE=table.block_size, BLOCK_STRIDE=table.block_stride,
        BLOCK_M=tuning.block_m, BLOCK_N=tuning.block_n, SPLIT_KEYS=tuning.split_keys,
        JOIN_APART=tuning.join_apart, EARLY=early, FLOAT16=float16,
        Q_SCALES=q_scales, K_SCALES=k_scales, V_SCALES=v_scales,
        num_warps=tuning.warps, num_stages=tuning.stages, **options,
    )  # fmt: skip
    if tuning.join_apart:
        join(out, partials, tiles, layer.sinks, v_descale, options)
