"""The caches of a target with latent attention, dense or sparse, in captured passes."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor import portable
from vllm_dflash.model_executor.attention.backends import backend_of, layout_for
from vllm_dflash.model_executor.attention.latent.backends import FlashLatent
from vllm_dflash.model_executor.attention.latent.flash import FlashPass
from vllm_dflash.model_executor.attention.latent.layout import Latent
from vllm_dflash.model_executor.attention.latent.metadata import LatentMetadata
from vllm_dflash.model_executor.attention.latent.sparse.layout import SparseLatent, is_indexer
from vllm_dflash.model_executor.attention.latent.sparse.selection import SparseMetadata
from vllm_dflash.model_executor.attention.metadata import RowMetadata, page_table
from vllm_dflash.model_executor.attention.target_cache import TargetCache
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows
from vllm_dflash.spec_decode.kernels.attention.latent.indexer import IndexerCache
from vllm_dflash.spec_decode.kernels.attention.move_kv import Mover
from vllm_dflash.spec_decode.kernels.attention.tiles import Pass
from vllm_dflash.spec_decode.policy.plan import Limits
from vllm_dflash.spec_decode.step.interfaces import Kernel, Shape


class LatentCache(TargetCache):
    """No back end's builder can run in a graph, so such an engine is on the portable path.

    With FlashAttention 3 we still call its kernel: for chains, and for the contexts of long trees.
    """

    def __init__(self, runner: GPUModelRunner, batch: Batch, limits: Limits) -> None:
        super().__init__(runner, batch, limits)
        self.portable = portable.enabled() or not all(map(has_flash, self.groups))
        self.single_row_graphs = True

    def metadata(self, rows: Rows, shape: Shape) -> dict[str, Any]:
        attn_pass = _whole_pass(rows, self.batch, shape.num_tokens)
        short = shape.kernel is Kernel.SHORT
        by_layer: dict[str, Any] = {}
        for group in self.groups:
            ours = RowMetadata(attn_pass, page_table(group, self.tables), None, short)
            flash = None if short or self.portable else self._flash(group, attn_pass, shape)
            by_layer |= dict.fromkeys(group.layer_names, LatentMetadata(ours, flash))
        return by_layer

    def _flash(self, group: AttentionGroup, attn_pass: Pass, shape: Shape) -> FlashPass:
        rows = attn_pass.rows
        num_reqs = attn_pass.num_reqs
        chains = shape.kernel is Kernel.BACKEND
        starts = rows.query_start_loc[: num_reqs + 1]
        seq_lens = rows.seq_lens[:num_reqs]
        return FlashPass(
            query_start_loc=starts,
            seq_lens=seq_lens if chains else seq_lens - starts.diff(),
            block_table=self.tables.input_block_tables[group.kv_cache_group_id][:num_reqs],
            max_query_len=shape.max_query_len,
            max_seq_len=self.runner.max_model_len,
            causal=chains,
            context_lens=self.batch.num_computed_tokens,
        )


def has_flash(group: AttentionGroup) -> bool:
    """It takes blocks of any size, so a block is one page of its cache."""
    return isinstance(backend_of(group.backend), FlashLatent)


class SparseCache(TargetCache):
    def __init__(self, runner: GPUModelRunner, batch: Batch, limits: Limits) -> None:
        super().__init__(runner, batch, limits)
        for group in self.groups if self.tree_requests else ():
            if indexers := list(filter(is_indexer, self._layers(group))):
                scales = [IndexerCache.of(layer.kv_cache).scales for layer in indexers]
                self.movers.append(Mover(scales, page_table(group, self.tables)))

    def metadata(self, rows: Rows, shape: Shape) -> dict[str, Any]:
        attn_pass = _whole_pass(rows, self.batch, shape.num_tokens)
        by_layer: dict[str, Any] = {}
        for group in self.groups:
            ours = RowMetadata(attn_pass, page_table(group, self.tables), rows_each=None)
            by_layer |= dict.fromkeys(group.layer_names, SparseMetadata(ours))
        return by_layer


def make_cache(runner: GPUModelRunner, batch: Batch, limits: Limits) -> TargetCache:
    """For a target of any kind."""
    kinds: dict[type, type[TargetCache]] = {Latent: LatentCache, SparseLatent: SparseCache}
    return kinds.get(type(layout_for(runner.model_config)), TargetCache)(runner, batch, limits)


def _whole_pass(rows: Rows, batch: Batch, num_tokens: int) -> Pass:
    num_reqs = min(num_tokens, batch.max_num_reqs)
    return Pass(rows, rows.query_start_loc, batch.idx_mapping, batch.num_reqs, num_reqs, num_tokens)
