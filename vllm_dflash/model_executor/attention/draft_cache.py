"""The drafter's K/V cache, which lives in vLLM's paged cache."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CompilationMode, VllmConfig
from vllm.config.kernel import IrOpPriorityConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor.attention.backends import layout_of, obstacle
from vllm_dflash.model_executor.attention.metadata import RowMetadata, page_table
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import PageTable, Rows
from vllm_dflash.spec_decode.kernels.attention.paging import map_slots
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass


def _op_priority(config: VllmConfig, model: nn.Module) -> IrOpPriorityConfig:
    """Which kernels the drafter's norms take.

    vLLM leaves norms to the compiler. In a class that it does not compile, such as GLM-4.7-Flash's
    MTP layer, each would then be several kernels.
    """
    compiled = not all(getattr(module, "do_not_compile", True) for module in model.modules())
    if compiled or config.compilation_config.mode == CompilationMode.NONE:
        return config.kernel_config.ir_op_priority
    eager = copy.copy(config)
    eager.compilation_config = copy.copy(config.compilation_config)
    eager.compilation_config.mode = CompilationMode.NONE
    return current_platform.get_default_ir_op_priority(eager)


class DraftCache:
    def __init__(self, config: VllmConfig, model: Any, names: set[str]) -> None:
        self.config = config
        known = config.compilation_config.static_forward_context
        self.by_name = {name: layer for name, layer in known.items() if name in names}
        layers = self.by_name.values()
        if why := next(filter(None, map(obstacle, layers)), None):
            raise ValueError(
                f"dflash_adaptive cannot draft with {why}. Set `attention_backend` to FLASH_ATTN "
                "or TRITON_ATTN, or `kv_cache_dtype` to auto, in the speculative config."
            )
        for layer in layers:
            layout_of(layer).route(layer)
        # Less the caches of indexers, which do not attend.
        self.layers = [layer for layer in layers if isinstance(layer, Attention | MLAAttention)]
        # These attend to the target's cache, and write nothing.
        self.readers = {
            each.layer_name for each in self.layers if each.kv_sharing_target_layer_name
        }
        self.causal: dict[str, bool] = {}
        if hasattr(model, "get_draft_attn_causal"):
            in_order = model.get_draft_kv_cache_layer_names()
            self.causal = dict(zip(in_order, model.get_draft_attn_causal(), strict=True))
        self.op_priority = _op_priority(config, model)
        self.groups: list[tuple[list[str], PageTable]] = []  # none while vLLM profiles memory

    def bind(self, groups: list[list[AttentionGroup]], tables: BlockTables) -> None:
        self.groups = [(g.layer_names, page_table(g, tables)) for each in groups for g in each]

    def slots(self, rows: Rows, batch: Batch, num_tokens: int) -> dict[str, Tensor]:
        by_layer: dict[str, Tensor] = {}
        for names, table in self.groups:
            if self.readers.issuperset(names):
                continue
            slots = rows.positions.new_empty(num_tokens)
            map_slots(slots, rows, batch, table)
            by_layer |= dict.fromkeys(names, slots)
        return by_layer

    @contextmanager
    def attending(self, attn_pass: Pass, batch: Batch, rows_each: int) -> Iterator[None]:
        metadata: dict[str, Any] = {}
        for names, table in self.groups:
            shared = RowMetadata(attn_pass, table, rows_each)
            metadata |= {n: replace(shared, causal=self.causal.get(n, False)) for n in names}
        metadata = {n: layout_of(self.by_name[n]).for_layers(own) for n, own in metadata.items()}
        # Given counts, vLLM does not poll the other data-parallel ranks, which draft on their own.
        ranks = self.config.parallel_config.data_parallel_size
        counts = (
            torch.full((ranks,), attn_pass.num_tokens, dtype=torch.int32) if ranks > 1 else None
        )
        with (
            self.op_priority.set_priority(),
            set_forward_context(
                metadata or None,
                self.config,
                num_tokens=attn_pass.num_tokens,
                num_tokens_across_dp=counts,
                slot_mapping=self.slots(attn_pass.rows, batch, attn_pass.num_tokens),
            ),
        ):
            yield
