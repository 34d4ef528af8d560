"""Cut a forward pass's attention into tiles, once for all its layers.

A tile is up to BLOCK_M lanes, each a (token, query head) pair, of one request and one K/V head.
When there are too few tiles to fill the card, each one's keys are split over several programs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.buffers import Rows
from vllm_dflash.spec_decode.kernels.attention.tuning import Tuning

MAX_SPLITS = tl.constexpr(16)


class Pass(NamedTuple):
    """One forward pass's rows. The counts are bounds; the device knows the rest."""

    rows: Rows
    query_start_loc: Tensor
    idx_mapping: Tensor
    count: Tensor  # of requests
    num_reqs: int
    num_tokens: int
    window: Tensor | None = None  # applies to every layer
    lone_rows: Tensor | None = None  # each request's one row that attends, if the others need not


@dataclass(frozen=True)
class Tiles:
    """The work of one pass, for all its layers of one shape."""

    entries: Tensor  # [n, 4]: one for each split of each tile, as `read_entry` reads them
    # [n * K/V heads]: the parts that have finished, or with `join_apart`, all that there are
    arrivals: Tensor
    splittable: int  # only entries below this are ever split
    tuning: Tuning


@triton.jit
def read_entry(entries: tl.tensor, entry: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first pair, the end of its request's pairs, `req_idx`, the split, and of how many."""
    fields = entries + entry * 4
    splits = tl.load(fields + 3)
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), splits // 256, splits % 256


@triton.jit(do_not_specialize=["bound", "size", "splittable"])
def _plan(
    entries: tl.tensor, starts: tl.tensor, idx_mapping: tl.tensor, requests: tl.tensor,
    bound: tl.tensor, size: tl.tensor, splittable: tl.tensor, LONE: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, REQUESTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.arange(0, REQUESTS)
    real = request < tl.minimum(tl.load(requests), bound)
    if LONE:
        query_lens = real.to(tl.int32)
    else:
        query_lens = tl.load(starts + request + 1, real, 0) - tl.load(starts + request, real, 0)
    tiles = tl.cdiv(query_lens * GROUP, BLOCK_M)
    total = tl.sum(tiles)
    splits = tl.minimum(tl.maximum(splittable // tl.maximum(total, 1), 1), MAX_SPLITS)
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile = entry // splits
    before = tl.cumsum(tiles, 0)[None, :] <= tile[:, None]  # the requests that end before a tile
    owner = tl.sum(before.to(tl.int32), axis=1)
    used = tile < total
    start = tl.load(starts + owner, used, 0)
    end = start + used.to(tl.int32) if LONE else tl.load(starts + owner + 1, used, 0)
    first = start * GROUP
    first += (tile - tl.sum(tl.where(before, tiles[None, :], 0), axis=1)) * BLOCK_M
    fields = entries + entry * 4
    inside = entry < size
    tl.store(fields, first, mask=inside)
    tl.store(fields + 1, end * GROUP, mask=inside)
    tl.store(fields + 2, tl.load(idx_mapping + owner, used, 0), mask=inside)
    tl.store(fields + 3, entry % splits * 256 + splits, mask=inside)


def plan_tiles(attn_pass: Pass, heads: int, group: int, tuning: Tuning) -> Tiles:
    splittable = max(tuning.programs // heads, 1)
    size = max(attn_pass.num_tokens * group // tuning.block_m + attn_pass.num_reqs, splittable)
    entries = attn_pass.count.new_empty(size, 4)
    lone = attn_pass.lone_rows
    _plan[(triton.cdiv(size, 16),)](
        entries=entries, starts=attn_pass.query_start_loc if lone is None else lone,
        idx_mapping=attn_pass.idx_mapping, requests=attn_pass.count, bound=attn_pass.num_reqs,
        size=size, splittable=splittable, LONE=lone is not None, GROUP=group, BLOCK=16,
        BLOCK_M=tuning.block_m, REQUESTS=triton.next_power_of_2(len(attn_pass.idx_mapping)),
    )  # fmt: skip
    # After the plan, so that attention that starts early finds the entries complete.
    arrivals = entries.new_zeros(splittable * heads)
    return Tiles(entries, arrivals, splittable, tuning)
