"""After a tree, move the accepted nodes' K/V to the places of their depths."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton

from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import PageTable, Verdict
from vllm_dflash.spec_decode.kernels.paging import slot_of
from vllm_dflash.spec_decode.shapes import NODES


@triton.jit
def _move(
    caches: tl.tensor, page_stride: tl.tensor, head_stride: tl.tensor, token_stride: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, requests: tl.tensor, tree: tl.tensor,
    state_rows: tl.tensor, computed: tl.tensor, num_sampled: tl.tensor, paths: tl.tensor,
    HEADS: tl.constexpr, WORDS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, NODES: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if (tl.load(tree) == 0) | (request >= tl.load(requests)):
        return
    cache = tl.load(caches + tl.program_id(1)).to(tl.pointer_type(tl.int32))
    state, sampled = tl.load(state_rows + request).to(tl.int64), tl.load(num_sampled + request)
    root = tl.load(computed + state) - sampled
    blocks = table + state * table_stride
    word = tl.arange(0, SIZE)
    inside = word < HEADS * WORDS
    cache += (word // WORDS).to(tl.int64) * head_stride + word % WORDS
    # A node never sits before its depth, so going down overwrites nothing still wanted.
    for depth in range(1, sampled):
        node = tl.load(paths + request * NODES + depth)
        if node != depth:
            old = slot_of(blocks, root + node, node > 0, BLOCK_SIZE, BLOCK_STRIDE)
            new = slot_of(blocks, root + depth, node > 0, BLOCK_SIZE, BLOCK_STRIDE)
            data = tl.load(cache + old // PAGE * page_stride + old % PAGE * token_stride, inside)
            tl.debug_barrier()
            tl.store(cache + new // PAGE * page_stride + new % PAGE * token_stride, data, inside)


class Mover:
    """For layers whose caches, [pages, heads, page size, K and V], share a layout and a table."""

    def __init__(self, caches: Sequence[Tensor], table: PageTable) -> None:
        self.table, self.words = table, caches[0].view(torch.int32)
        addresses = sorted({cache.data_ptr() for cache in caches})  # layers may share a cache
        self.caches = torch.tensor(addresses, dtype=torch.int64, device=caches[0].device)

    def move(self, batch: Batch, verdict: Verdict, requests: int) -> None:
        _, heads, page, words = self.words.shape
        table = self.table
        _move[(requests, len(self.caches))](
            self.caches, *self.words.stride()[:3], table.blocks, table.blocks.stride(0),
            batch.requests, batch.tree, batch.row, batch.computed, verdict.num_sampled,
            verdict.path, heads, words, triton.next_power_of_2(heads * words), page,
            table.block_size, table.block_stride, NODES,
        )  # fmt: skip
