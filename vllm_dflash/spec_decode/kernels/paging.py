"""From places in a request's sequence to slots of the paged cache."""

from torch import Tensor
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import PageTable, Rows

BLOCK = 256


@triton.jit
def slot_of(
    blocks: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> tl.tensor:
    block = tl.load(blocks + place // BLOCK_SIZE, mask=live, other=0)
    return block.to(tl.int64) * BLOCK_STRIDE + place % BLOCK_SIZE


@triton.jit
def request_of(
    query_start: tl.tensor, requests: tl.tensor, row: tl.tensor, STEPS: tl.constexpr
) -> tl.tensor:
    """The batch position that holds each row; `requests` for rows past the last."""
    found = row * 0
    for step in tl.static_range(STEPS):
        probe = tl.minimum(found + (1 << (STEPS - 1 - step)), requests)
        found = tl.where(tl.load(query_start + probe) <= row, probe, found)
    return found


@triton.jit(do_not_specialize=["count"])
def _map_slots(
    slots: tl.tensor, owners: tl.tensor, places: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, count: tl.tensor, count_ptr: tl.tensor, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    if count_ptr is not None:
        inside &= row < tl.load(count_ptr)
    place = tl.load(places + row, mask=inside, other=-1)
    blocks = table + tl.load(owners + row, mask=inside, other=0).to(tl.int64) * table_stride
    slot = slot_of(blocks, place, place >= 0, BLOCK_SIZE, BLOCK_STRIDE)
    tl.store(slots + row, tl.where(place >= 0, slot, -1), mask=inside)


def map_slots(slots: Tensor, rows: Rows, table: PageTable, count: Tensor | None = None) -> None:
    """Fill `slots`, or only its first `count` entries."""
    _map_slots[(triton.cdiv(len(slots), BLOCK),)](
        slots, rows.owner, rows.place, table.blocks, table.blocks.stride(0), len(slots), count,
        table.block_size, table.block_stride, BLOCK,
    )  # fmt: skip


@triton.jit
def _gather_tables(
    out: tl.tensor, table: tl.tensor, table_stride: tl.tensor, state_rows: tl.tensor,
    computed: tl.tensor, seq_lens: tl.tensor, requests: tl.tensor, tokens: tl.tensor,
    window: tl.tensor, BLOCK_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(tokens) == 0:
        return
    for request in range(tl.program_id(0), tl.load(requests), tl.num_programs(0)):
        state = tl.load(state_rows + request).to(tl.int64)
        used = tl.cdiv(tl.load(seq_lens + request), BLOCK_SIZE)
        # Blocks behind a sliding window may belong to someone else by now.
        freed = tl.where(window > 0, (tl.load(computed + state) - window) // BLOCK_SIZE, 0)
        for first in range(0, used, BLOCK):
            at = first + tl.arange(0, BLOCK)
            block = tl.load(table + state * table_stride + at, (at < used) & (at >= freed), 0)
            tl.store(out + request * table_stride + at, block, mask=at < used)


def gather_tables(
    out: Tensor, table: PageTable, batch: Batch, rows: Rows, window: int, programs: int
) -> None:
    """Put the block tables in batch order, as vLLM's attention back ends want them."""
    _gather_tables[(programs,)](
        out, table.blocks, table.blocks.stride(0), batch.row, batch.computed, rows.seq_lens,
        batch.requests, batch.tokens, window, table.block_size, BLOCK,
    )  # fmt: skip
