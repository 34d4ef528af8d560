"""Attention metadata for the target's captured passes, built on the device from fixed buffers."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor.attention.paged import (
    RowMetadata,
    flash_reads_context,
    outruns_backend,
    page_table,
    route,
)
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.kernels.move_kv import Mover
from vllm_dflash.spec_decode.kernels.paging import gather_tables, map_slots
from vllm_dflash.spec_decode.kernels.tiles import Pass

if TYPE_CHECKING:
    from vllm_dflash.model_executor.runner import Runner

USUAL_ROWS = 4  # per request, where there are enough requests for it to matter
# FlashAttention keeps a float32 output per token and split; a large step needs few splits.
SPLIT_TOKENS = 4096


class Kernel(Enum):
    BACKEND = auto()  # vLLM's, for chains
    SHORT = auto()  # ours, tuned for short contexts
    LONG = auto()  # ours, for trees over long contexts, with FlashAttention's help if it can


@dataclass(frozen=True, slots=True)
class Shape:
    """What a pass's attention is captured for."""

    tokens: int
    longest: int  # the most rows of one request
    kernel: Kernel = Kernel.BACKEND


def target_groups(runner: "Runner") -> list[AttentionGroup]:
    drafter: set[str] = getattr(runner.speculator, "draft_attn_layer_names", set())
    groups = [group for each in runner.attn_groups for group in each]
    return [
        replace(group, layer_names=names)
        for group in groups
        if (names := [name for name in group.layer_names if name not in drafter])
    ]


class TargetAttention:
    def __init__(self, runner: "Runner", batch: Batch, rows: Rows, tree_requests: int) -> None:
        self.runner, self.batch, self.rows = runner, batch, rows
        self.tree_requests = tree_requests
        self.tables = runner.block_tables
        self.groups = [
            g for g in target_groups(runner) if isinstance(g.kv_cache_spec, AttentionSpec)
        ]
        self.movers = []
        layers = runner.compilation_config.static_forward_context
        own = [layers[name] for group in self.groups for name in group.layer_names]
        # Fusing a quantisation into attention takes the back end's kernel.
        fused = runner.compilation_config.pass_config.fuse_attn_quant
        self.takes_chains = not fused and all(map(outruns_backend, own))
        if tree_requests or self.takes_chains:
            route(own)
        for group in self.groups if tree_requests else ():
            caches = [layers[name].kv_cache for name in group.layer_names]
            self.movers.append(Mover(caches, page_table(group, self.tables)))

    def locate(self, max_tokens: int, programs: int) -> None:
        """Fill vLLM's slot mappings and block tables, as its own step would."""
        batch, tables = self.batch, self.tables
        for index, group in {g.kv_cache_group_id: g for g in self.groups}.items():
            table = replace(page_table(group, tables), block_stride=tables.block_sizes[index])
            map_slots(tables.slot_mappings[index, :max_tokens], self.rows, table, batch.tokens)
            window = self.runner.kv_cache_config.kv_cache_groups[index].sliding_window_reach
            gather_tables(
                tables.input_block_tables[index], table, batch, self.rows, window, programs
            )

    def slots(self, tokens: int) -> dict[str, torch.Tensor]:
        mappings = self.tables.slot_mappings[:, :tokens]
        return build_slot_mappings_by_layer(mappings, self.runner.kv_cache_config)

    def metadata(self, shape: Shape) -> dict[str, Any]:
        if shape.kernel is Kernel.BACKEND:
            return self._for_backend(shape, self.rows.seq_lens, causal=True)
        batch, rows, tokens = self.batch, self.rows, shape.tokens
        long = shape.kernel is Kernel.LONG
        requests = min(tokens, self.tree_requests if long else batch.max_requests)
        work = Pass(rows, rows.query_start, batch.row, batch.requests, requests, tokens)
        layers = self.runner.compilation_config.static_forward_context
        contexts = None
        by_layer: dict[str, Any] = {}
        for group in self.groups:
            table, names = page_table(group, self.tables), group.layer_names
            if long and all(flash_reads_context(layers[name]) for name in names):
                if contexts is None:  # one call builds every group's
                    lengths = rows.seq_lens - rows.query_start.diff()
                    contexts = self._for_backend(shape, lengths, causal=False)
                context = contexts[names[0]], batch.computed
                metadata = RowMetadata(work, table, USUAL_ROWS, short=True, context=context)
            else:
                metadata = RowMetadata(work, table, None if long else USUAL_ROWS, short=not long)
            by_layer |= dict.fromkeys(names, metadata)
        return by_layer

    def _for_backend(self, shape: Shape, seq_lens: torch.Tensor, causal: bool) -> dict[str, Any]:
        """The back end's builder runs inside the graph."""
        runner, rows, tokens = self.runner, self.rows, shape.tokens
        requests = min(tokens, self.batch.max_requests)
        by_cache: list[list[AttentionGroup]] = [[] for _ in runner.attn_groups]
        for group in self.groups:
            by_cache[group.kv_cache_group_id].append(group)
            builder: Any = group.get_metadata_builder()
            if getattr(builder, "max_num_splits", 0):
                most = builder.attention_config.flash_attn_max_num_splits_for_cuda_graph
                builder.max_num_splits = min(most, max(SPLIT_TOKENS // tokens, 1))
        return build_attn_metadata(
            by_cache,
            requests,
            tokens,
            rows.query_start[: requests + 1],
            torch.arange(requests + 1, dtype=torch.int32, device="cpu") * tokens // requests,
            shape.longest,
            seq_lens,
            runner.max_model_len,
            [table[:requests] for table in self.tables.input_block_tables],
            self.tables.slot_mappings[:, :tokens],
            runner.kv_cache_config,
            positions=rows.positions[:tokens],
            causal=causal,
        )

    def commit(self, verdict: Verdict, requests: int) -> None:
        for mover in self.movers:
            mover.move(self.batch, verdict, min(requests, self.tree_requests))
