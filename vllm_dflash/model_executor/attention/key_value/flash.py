"""FlashAttention. Version 3 reads long contexts faster than our kernel does."""

from typing import Any

from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides

from vllm_dflash.model_executor.attention.backend import Backend
from vllm_dflash.spec_decode.kernels.attention.attend import Layer


class Flash(Backend):
    backend_class = "FlashAttentionBackend"
    impl_class = "FlashAttentionImpl"

    def expects_ragged_graphs(self) -> bool:
        if not current_platform.is_cuda():
            return True
        from vllm.v1.attention.backends.fa_utils import get_flash_attn_version  # needs a GPU

        return get_flash_attn_version() != 2

    def reads_context(self, layer: Any) -> bool:
        return (
            layer.impl.vllm_flash_attn_version == 3
            and layer.sliding_window is None
            and not layer.kv_cache_dtype.startswith("fp8")
        )

    def attend_context(
        self, output: Tensor, query: Tensor, cache: Tensor, metadata: Any, scores: Layer
    ) -> Tensor:
        from vllm.vllm_flash_attn import flash_attn_varlen_func  # needs a GPU

        halves = cache.transpose(1, 2).split([query.shape[-1], output.shape[-1]], dim=-1)
        keys, values = map(canonicalize_singleton_dim_strides, halves)
        _, lse = flash_attn_varlen_func(
            query, keys, values, metadata.max_query_len, metadata.query_start_loc,
            metadata.max_seq_len, seqused_k=metadata.seq_lens, softmax_scale=scores.scale,
            softcap=scores.softcap, block_table=metadata.block_table, out=output,
            scheduler_metadata=metadata.scheduler_metadata, num_splits=metadata.max_num_splits,
            fa_version=3, return_softmax_lse=True,
        )  # fmt: skip
        return lse


class FlashDiffKV(Flash):
    """For values of another size than the keys."""

    backend_class = "FlashAttentionDiffKVBackend"
    impl_class = "FlashAttentionDiffKVImpl"
