"""FlashInfer's and FlashAttention's layers on the emulator: their classes, with torch's kernels."""

import torch

from vllm_dflash import emulator

FP8 = torch.float8_e4m3fn


def builder_that_captures(support):
    from vllm.config import get_current_vllm_config
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder

    class Builder(TritonAttentionMetadataBuilder):
        @classmethod
        def get_cudagraph_support(cls, vllm_config, kv_cache_spec):
            get_current_vllm_config()  # as FlashInfer's does. It raises if none is set
            return AttentionCGSupport[support]

        def build_for_cudagraph_capture(self, batch):
            assert support != "UNIFORM_SINGLE_TOKEN_DECODE" or batch.max_query_len == 1
            return super().build_for_cudagraph_capture(batch)

    return staticmethod(lambda: Builder)


def store(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale):
    from vllm_dflash.emulator.attention import store_kv

    if cache_dtype == "fp8":
        scaled = key / k_scale, value / v_scale
        key, value = (each.clamp(-448, 448).to(FP8).view(torch.uint8) for each in scaled)
    store_kv(key, value, key_cache, value_cache, slots)


def forward(impl, layer, query, key, value, cache, batch, output, *unused, **also_unused):
    from vllm_dflash.emulator.attention import attend

    if batch is None:
        return
    keys, values = cache.transpose(1, 2).chunk(2, -1)
    if impl.kv_cache_dtype == "fp8":
        keys = keys.view(FP8).float() * layer._k_scale
        values = values.view(FP8).float() * layer._v_scale
        query = query.float() * layer._q_scale if query.dtype == FP8 else query
    attend(
        q=query, k=keys, v=values, out=output, causal=True, softmax_scale=impl.scale,
        cu_seqlens_q=batch.query_start_loc, seqused_k=batch.seq_lens,
        block_table=batch.block_table, window_size=impl.sliding_window,
    )  # fmt: skip


def flashinfer(support, quantises_query=False):
    """`support` names the batches that it captures. A B200's layers quantise the query."""
    emulator.install()
    from vllm.v1.attention.backends import flashinfer

    real = flashinfer.FlashInferImpl.__init__

    def build(self, *args):
        real(self, *args)
        self.supports_quant_query_input = quantises_query

    flashinfer.FlashInferBackend.get_builder_cls = builder_that_captures(support)
    flashinfer.FlashInferImpl.forward = forward
    if quantises_query:
        flashinfer.FlashInferImpl.__init__ = build
    flashinfer.get_device_sm_count = lambda device: 1
    flashinfer._get_multi_ctas_kv_counter_buffer = lambda *args: None
    torch.ops._C_cache_ops.reshape_and_cache_flash = store


def flash_attention():
    emulator.install()
    from vllm.v1.attention.backends import flash_attn

    flash_attn.FlashAttentionBackend.get_builder_cls = builder_that_captures("ALWAYS")
    flash_attn.FlashAttentionImpl.forward = forward
    flash_attn.get_flash_attn_version = lambda **unused: 4
    flash_attn.reshape_and_cache_flash = store
