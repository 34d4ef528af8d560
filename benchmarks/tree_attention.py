"""Microseconds per layer for two ways to attend over a tree, beside FlashAttention on a chain.

    python benchmarks/tree_attention.py

`one kernel` is ours. `merged` is FlashAttention over the context, then a Triton kernel that
attends within the tree and merges the two.
"""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from vllm_dflash.model_executor.attention.target import USUAL_ROWS
from vllm_dflash.model_executor.forward import SHORT_CONTEXT
from vllm_dflash.spec_decode.buffers import PageTable, Rows
from vllm_dflash.spec_decode.kernels.attention import Layer, Pass, attend, plan_tiles
from vllm_dflash.spec_decode.kernels.tuning import tuning_for

LAYERS, PAGE = 12, 16  # a cache for each layer, so that reads miss the L2 as in a model
SHAPES = [(16, 3, 64), (8, 4, 128)]  # K/V heads, query heads for each, head size
CASES = [(1, 64, 300), (8, 16, 300), (32, 8, 300), (128, 4, 300), (1, 32, 7000), (8, 16, 7000)]


@triton.jit
def _merge(
    out, query, key, value, masks, lse, lse_stride, scale,
    NODES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    head, node, dim = tl.program_id(1), tl.arange(0, max(NODES, 16)), tl.arange(0, SIZE)
    row, live = tl.program_id(0) * NODES + node, node < NODES
    at = (row[:, None] * HEADS * GROUP + head) * SIZE + dim[None, :]
    kv = (row[:, None] * HEADS + head // GROUP) * SIZE + dim[None, :]
    k, v = tl.load(key + kv, live[:, None], 0.0), tl.load(value + kv, live[:, None], 0.0)
    score = tl.dot(tl.load(query + at, live[:, None], 0.0), tl.trans(k)) * scale
    seen = (tl.load(masks + row, live, 1)[:, None] >> node[None, :].to(tl.int64)) & 1 != 0
    score = tl.where(seen, score, float("-inf"))
    context = tl.load(lse + head * lse_stride + row, live, 0.0)
    top = tl.maximum(tl.max(score, axis=1), context)
    weight, share = tl.exp(score - top[:, None]), tl.exp(context - top)
    mixed = tl.dot(weight.to(v.dtype), v) + share[:, None] * tl.load(out + at, live[:, None], 0.0)
    tl.store(out + at, mixed / (tl.sum(weight, axis=1) + share)[:, None], live[:, None])


class Case:
    """Its trees are chains, so that all three ways must agree. No kernel's work depends on that."""

    def __init__(self, requests, nodes, context, heads, group, size):
        self.nodes, self.context, self.shape = nodes, context, (heads, group, size)
        tokens, pages = requests * nodes, (context + nodes) // PAGE + 1
        blocks = torch.randperm(requests * pages, dtype=torch.int32).view(requests, pages)
        self.table = PageTable(blocks, PAGE, PAGE)
        self.caches = torch.randn(LAYERS, blocks.numel(), PAGE, heads, 2 * size).bfloat16()
        self.query = torch.randn(tokens, heads * group, size).bfloat16()
        self.out = torch.empty_like(self.query)
        self.rows = rows = Rows(InputBuffers(requests, tokens, blocks.device))
        node = torch.arange(tokens) % nodes
        rows.place[:] = rows.positions[:] = context + node
        rows.base[:], rows.mask[:] = context, (2 << node) - 1
        rows.query_start[:] = torch.arange(requests + 1) * nodes
        state = torch.arange(requests, dtype=torch.int32)
        self.work = Pass(rows, rows.query_start, state, state[-1:] + 1, requests, tokens)
        own = self.caches[-1][blocks.long()].flatten(1, 2)[:, context : context + nodes]
        self.key, self.value = (part.flatten(0, 1).contiguous() for part in own.chunk(2, -1))

    def one_kernel(self, tuning=None):
        heads, group, size = self.shape
        units = torch.cuda.get_device_properties().multi_processor_count
        each = USUAL_ROWS * group if self.context <= SHORT_CONTEXT else None
        tuning = tuning or tuning_for(self.work.tokens * heads * group, each, 2 * size, units)
        tiles = plan_tiles(self.work, heads, group, tuning)
        for cache in self.caches.transpose(2, 3):
            attend(self.out, self.query, cache, self.table, self.work, tiles, Layer(size**-0.5))

    def flash(self, keys, causal, then=None):
        (heads, group, size), starts = self.shape, self.rows.query_start
        lengths = torch.full_like(starts[1:], keys)
        schedule = get_scheduler_metadata(
            len(lengths), self.nodes, 8192, heads * group, heads, size, lengths,
            cu_seqlens_q=starts, page_size=PAGE, causal=causal, num_splits=32,
        )  # fmt: skip
        for cache in self.caches:
            result = flash_attn_varlen_func(
                self.query, *cache.chunk(2, -1), self.nodes, starts, 8192, seqused_k=lengths,
                causal=causal, block_table=self.table.blocks, out=self.out, fa_version=3,
                scheduler_metadata=schedule, num_splits=32, return_softmax_lse=then is not None,
            )  # fmt: skip
            if then is not None:
                then(result[1])

    def chain(self):
        self.flash(self.context + self.nodes, causal=True)

    def merged(self):
        heads, group, size = self.shape

        def merge(lse):
            _merge[(self.work.requests, heads * group)](
                self.out, self.query, self.key, self.value, self.rows.mask, lse, lse.stride(0),
                size**-0.5, self.nodes, heads, group, size,
            )  # fmt: skip

        self.flash(self.context, causal=False, then=merge)

    def time(self, way):
        self.chain()
        expected = self.out.clone()
        self.out.zero_()
        way()
        torch.testing.assert_close(self.out, expected, atol=0.02, rtol=0.02)
        return 1e3 * triton.testing.do_bench_cudagraph(way, rep=3, return_mode="median") / LAYERS


def main():
    torch.set_default_device("cuda")
    print(
        "| Heads | Requests | Nodes | Context | One kernel | Merged | Chain |\n" + "|---" * 7 + "|"
    )
    for heads, group, size in SHAPES:
        for load in CASES:
            case = Case(*load, heads, group, size)
            times = [f"{case.time(way):.1f}" for way in (case.one_kernel, case.merged, case.chain)]
            cells = [f"{heads * group}/{heads} x {size}", *map(str, load), *times]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
