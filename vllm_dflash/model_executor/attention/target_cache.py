"""The target's K/V cache in captured passes. Its metadata is built on the device."""

import math
from dataclasses import replace
from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor.attention.backend import Backend
from vllm_dflash.model_executor.attention.backends import backend_of, layout_of, obstacle
from vllm_dflash.model_executor.attention.metadata import ContextPass, RowMetadata, page_table
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.kernels.attention.move_kv import Mover
from vllm_dflash.spec_decode.kernels.attention.paging import gather_tables, map_slots
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass
from vllm_dflash.spec_decode.policy.plan import Limits
from vllm_dflash.spec_decode.step.interfaces import Kernel, Shape

USUAL_ROWS = 4  # per request, where there are enough requests for it to matter
SHORT_WINDOW = 512  # tokens: a layer that sees no more is tiled as for short contexts


def target_groups(runner: GPUModelRunner) -> list[AttentionGroup]:
    drafter: set[str] = getattr(runner.speculator, "draft_attn_layer_names", set())
    groups = [group for each in runner.attn_groups for group in each]
    return [
        replace(group, layer_names=names)
        for group in groups
        if (names := [name for name in group.layer_names if name not in drafter])
    ]


def attention_groups(runner: GPUModelRunner) -> list[AttentionGroup]:
    """The target's, less its recurrent layers."""
    return [g for g in target_groups(runner) if isinstance(g.kv_cache_spec, AttentionSpec)]


def _backend(group: AttentionGroup) -> Backend:
    backend = backend_of(group.backend)
    assert backend is not None, "other back ends take the fallback"
    return backend


class TargetCache:
    single_row_graphs = False  # the back end is faster if told that no request has a draft

    def __init__(self, runner: GPUModelRunner, batch: Batch, limits: Limits) -> None:
        self.runner = runner
        self.batch = batch
        self.portable = limits.portable
        self.tree_requests = limits.tree_requests
        self.tables = runner.block_tables
        self.config = runner.kv_cache_config
        self.groups = attention_groups(runner)
        layers = [layer for group in self.groups for layer in self._layers(group)]
        # Fusing a quantisation into attention takes the back end's kernel.
        fused = runner.compilation_config.pass_config.fuse_attn_quant
        served = not fused and not any(map(obstacle, layers))
        # Beside trees, our kernel may take whatever is short, and decoding at any length.
        self.takes_short = served and all(layout_of(each).outruns_backend(each) for each in layers)
        self.takes_decoding = served and not all(
            _backend(group).splits_long_contexts() for group in self.groups
        )
        if self.tree_requests or self.takes_short or self.takes_decoding or self.portable:
            for layer in layers:
                layout_of(layer).route(layer)
        self.movers: list[Mover] = []
        for group in self.groups if self.tree_requests else ():
            caches = [layout_of(layer).own_cache(layer) for layer in self._layers(group)]
            if owned := [cache for cache in caches if cache is not None]:
                self.movers.append(Mover(owned, page_table(group, self.tables)))

    def _layers(self, group: AttentionGroup) -> list[Any]:
        known = self.runner.compilation_config.static_forward_context
        return [known[name] for name in group.layer_names]

    def locate(self, rows: Rows, num_tokens: int) -> None:
        """Fill vLLM's slot mappings and block tables, as its own step would."""
        batch = self.batch
        tables = self.tables
        num_reqs = min(num_tokens, batch.max_num_reqs)
        for index, group in {g.kv_cache_group_id: g for g in self.groups}.items():
            table = page_table(group, tables)._replace(block_stride=tables.block_sizes[index])
            map_slots(tables.slot_mappings[index, :num_tokens], rows, batch, table)
            window = self.config.kv_cache_groups[index].sliding_window_reach
            gather_tables(tables.input_block_tables[index], table, batch, rows, window, num_reqs)

    def slots(self, num_tokens: int) -> dict[str, torch.Tensor]:
        return build_slot_mappings_by_layer(self.tables.slot_mappings[:, :num_tokens], self.config)

    def metadata(self, rows: Rows, shape: Shape) -> dict[str, Any]:
        if shape.kernel is Kernel.BACKEND:
            return self.for_backend(rows, shape, rows.seq_lens, causal=True)
        batch = self.batch
        long = shape.kernel is Kernel.LONG
        helped = long and not self.portable  # the back end may attend to the contexts
        # Data-parallel ranks all take this kernel if one of them has a tree.
        trees_only = helped and not self.takes_decoding and self.runner.dp_size == 1
        num_reqs = min(shape.num_tokens, self.tree_requests if trees_only else batch.max_num_reqs)
        requests = batch.idx_mapping, batch.num_reqs
        attn_pass = Pass(rows, rows.query_start_loc, *requests, num_reqs, shape.num_tokens)
        contexts = None
        by_layer: dict[str, Any] = {}
        for group in self.groups:
            table = page_table(group, self.tables)
            backend = _backend(group)
            layers = self._layers(group)
            windows = [layout_of(layer).window(layer) or math.inf for layer in layers]
            if not long or max(windows) <= SHORT_WINDOW:
                metadata = RowMetadata(attn_pass, table, USUAL_ROWS, short=True)
            elif helped and all(map(backend.reads_context, layers)):
                if contexts is None:  # one call builds every group's
                    lengths = rows.seq_lens - rows.query_start_loc.diff()
                    contexts = self.for_backend(rows, shape, lengths, causal=False)
                own = contexts[group.layer_names[0]]
                context = ContextPass(backend, own, batch.num_computed_tokens)
                metadata = RowMetadata(attn_pass, table, USUAL_ROWS, short=True, context=context)
            else:
                metadata = RowMetadata(attn_pass, table, rows_each=None)
            by_layer |= dict.fromkeys(group.layer_names, metadata)
        return by_layer

    def for_backend(
        self, rows: Rows, shape: Shape, seq_lens: torch.Tensor, causal: bool
    ) -> dict[str, Any]:
        """The back end's builder runs inside the graph."""
        if self.portable and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("The portable path must not capture a back end's ragged batch.")
        num_tokens = shape.num_tokens
        num_reqs = min(num_tokens, self.batch.max_num_reqs)
        by_cache: list[list[AttentionGroup]] = [[] for _ in self.runner.attn_groups]
        for group in self.groups:
            by_cache[group.kv_cache_group_id].append(group)
        return build_attn_metadata(
            by_cache,
            num_reqs,
            num_tokens,
            rows.query_start_loc[: num_reqs + 1],
            torch.arange(num_reqs + 1, dtype=torch.int32, device="cpu") * num_tokens // num_reqs,
            shape.max_query_len,
            seq_lens,
            self.runner.max_model_len,
            [table[:num_reqs] for table in self.tables.input_block_tables],
            self.tables.slot_mappings[:, :num_tokens],
            self.config,
            positions=rows.positions[:num_tokens],
            causal=causal,
        )

    def commit(self, verdict: Verdict, num_reqs: int) -> None:
        for mover in self.movers:
            mover.move(self.batch, verdict, min(num_reqs, self.tree_requests))
