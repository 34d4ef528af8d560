"""Joins the parts of attention tiles whose keys were split over several programs.

A part is one program's `acc`, [BLOCK_M, V_BLOCK], then its `m_i`, then its `l_i`.
Parts are summed in a fixed order, so that the result repeats exactly.
"""

from typing import Any

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.kernels.attention.tiles import MAX_SPLITS, Tiles, read_entry
from vllm_dflash.spec_decode.kernels.background import skippable

LOG2_E = tl.constexpr(1.4426950408889634)
JOINED_VALUES = 1024  # at most, for each job of `_join`: all their parts must fit its registers


@triton.jit
def merge(
    parts: tl.tensor,
    stride: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A whole tile's `acc`, `m_i` and `l_i`.

    Other programs of the same launch wrote the parts, so the loads bypass this one's L1 cache.
    """
    lane = tl.arange(0, BLOCK_M)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    acc_offsets = lane[:, None] * V_BLOCK + tl.arange(0, V_BLOCK)[None, :]
    m_offsets = BLOCK_M * V_BLOCK + lane
    m_pointers = parts + split * stride + m_offsets[None, :]
    m_parts = tl.load(m_pointers, split < splits, -1e30, cache_modifier=".cg")
    l_parts = tl.load(m_pointers + BLOCK_M, split < splits, 0.0, cache_modifier=".cg")
    m_i = tl.max(m_parts, axis=0)
    acc = tl.zeros((BLOCK_M, V_BLOCK), tl.float32)
    UNROLL: tl.constexpr = 4 if BLOCK_M * V_BLOCK <= 4096 else 2  # loads in flight together
    for first in range(0, splits, UNROLL):
        for i in tl.static_range(UNROLL):
            part = parts + (first + i) * stride
            exists = first + i < splits
            alpha = tl.exp2(tl.load(part + m_offsets, exists, -1e30, cache_modifier=".cg") - m_i)
            acc += alpha[:, None] * tl.load(part + acc_offsets, exists, 0.0, cache_modifier=".cg")
    return acc, m_i, tl.sum(l_parts * tl.exp2(m_parts - m_i[None, :]), axis=0)


@triton.jit
def normalised(
    acc: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, sinks: tl.tensor, q_head: tl.tensor,
    v_descale: tl.tensor, scale_index: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The attention's output. A sink is one more score, with no value."""
    if sinks is not None:
        l_i += tl.exp2(tl.load(sinks + q_head).to(tl.float32) * LOG2_E - m_i)
    if v_descale is not None:
        acc *= tl.load(v_descale + scale_index)
    return acc / tl.where(l_i > 0, l_i, 1.0)[:, None]


@skippable
@triton.jit(do_not_specialize=["splittable"])
def _join(
    out: tl.tensor, out_stride: tl.tensor, entries: tl.tensor, arrivals: tl.tensor,
    partials: tl.tensor, splittable: tl.tensor, sinks: tl.tensor, v_descale: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr, LANES: tl.constexpr, V_SCALES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    PART: tl.constexpr = BLOCK_M * (V_BLOCK + 2)
    JOBS: tl.constexpr = BLOCK_M // LANES  # for each tile
    planned_splits = read_entry(entries, 0)[4]  # the same for every tile
    if EARLY:
        tl.extra.cuda.gdc_wait()
    jobs = tl.where(planned_splits > 1, splittable // planned_splits * HEADS * JOBS, 0)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        entry = job // JOBS // HEADS * planned_splits
        head = job // JOBS % HEADS
        first, last, _, _, _ = read_entry(entries, entry)
        first_program = entry * HEADS + head
        splits = tl.load(arrivals + first_program)
        lane = job % JOBS * LANES + tl.arange(0, LANES)
        dim = tl.arange(0, V_BLOCK)
        live = (first + lane < last) & (splits > 1)

        # [lanes, parts, values]: a warp takes a lane, and has all its loads in flight at once.
        split = tl.arange(0, MAX_SPLITS)[None, :]
        parts = partials + (first_program + split * HEADS) * PART
        exists = live[:, None] & (split < splits)
        m_pointers = parts + BLOCK_M * V_BLOCK + lane[:, None]
        m_parts = tl.load(m_pointers, exists, -1e30)
        l_parts = tl.load(m_pointers + BLOCK_M, exists, 0.0)
        acc_pointers = (parts + lane[:, None] * V_BLOCK)[:, :, None] + dim[None, None, :]
        acc_parts = tl.load(acc_pointers, exists[:, :, None], 0.0)
        m_i = tl.max(m_parts, axis=1)
        alpha = tl.exp2(m_parts - m_i[:, None])
        acc = tl.sum(acc_parts * alpha[:, :, None], axis=1)
        l_i = tl.sum(l_parts * alpha, axis=1)

        row = (first + lane) // GROUP
        q_head = head * GROUP + (first + lane) % GROUP
        acc = normalised(acc, m_i, l_i, sinks, q_head, v_descale, head % V_SCALES)
        offsets = row[:, None].to(tl.int64) * out_stride + q_head[:, None] * V_SIZE + dim[None, :]
        tl.store(out + offsets, acc, mask=live[:, None] & (dim[None, :] < V_SIZE))


def join(
    out: Tensor,
    partials: Tensor,
    tiles: Tiles,
    sinks: Tensor | None,
    v_descale: Tensor | None,
    options: dict[str, Any],
) -> None:
    """On the whole card: one program would take as long over large tiles as attention itself."""
    num_parts, block_m, width = partials.shape
    num_kv_heads = num_parts // tiles.splittable
    v_block = width - 2
    _join[(2 * num_parts,)](
        out=out, out_stride=out.stride(0), entries=tiles.entries, arrivals=tiles.arrivals,
        partials=partials, splittable=tiles.splittable, sinks=sinks, v_descale=v_descale,
        HEADS=num_kv_heads, GROUP=out.shape[1] // num_kv_heads, V_SIZE=out.shape[2],
        V_BLOCK=v_block, BLOCK_M=block_m,
        LANES=min(4, JOINED_VALUES // v_block) if out.is_cuda else block_m,
        V_SCALES=1 if v_descale is None else v_descale.numel(), EARLY=bool(options), **options,
    )  # fmt: skip
