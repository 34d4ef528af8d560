"""The back ends that we know, and which of their layers our kernel can serve."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_dflash.model_executor import patches, portable
from vllm_dflash.model_executor.attention.backend import Backend
from vllm_dflash.model_executor.attention.flash import Flash
from vllm_dflash.model_executor.attention.flashinfer import FlashInfer
from vllm_dflash.model_executor.attention.triton import Triton
from vllm_dflash.settings import settings_of

BACKENDS: tuple[Backend, ...] = (Flash(), Triton(), FlashInfer())


def backend_of(vllm_backend: type) -> Backend | None:
    """None also for a wrapped back end, such as chunked attention's, which plans on the host."""
    return next((each for each in BACKENDS if each.backend_class == vllm_backend.__name__), None)


def backend_named(name: AttentionBackendEnum) -> Backend | None:
    """The same without importing vLLM's class, which may need a GPU."""
    vllm_class = (name.value or "").rpartition(".")[2]
    return next((each for each in BACKENDS if each.backend_class == vllm_class), None)


def limit_to_uniform_batches(config: VllmConfig) -> None:
    """Make this engine's back ends like FlashAttention 2, while `portable.VARIABLE` is set."""

    def applies(built_for: VllmConfig) -> bool:
        return portable.enabled() and settings_of(built_for) is not None

    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, Attention) and backend_of(vllm_backend := layer.get_attn_backend()):
            patches.capture_only_uniform_batches(vllm_backend.get_builder_cls(), applies)


def obstacle(layer: Any) -> str | None:
    """Why our kernel cannot stand in for this layer's. It takes none that it does not know."""
    if not isinstance(layer, Attention) or layer.attn_type != AttentionType.DECODER:
        return f"{type(layer).__name__} layers"
    if (backend := backend_of(layer.get_attn_backend())) is None:
        return f"the {layer.get_attn_backend().get_name()} attention back end"
    if layer.kv_cache_dtype not in backend.cache_dtypes:
        return f"a {layer.kv_cache_dtype} K/V cache"
    scales = layer._q_scale, layer._k_scale, layer._v_scale
    if any(scale.numel() not in (1, layer.num_kv_heads) for scale in scales):
        return "K/V scales that are neither one for the layer nor one for each head"
    if layer.head_size != layer.head_size_v or layer.head_size > 256:
        return "this head size"
    if layer.impl.alibi_slopes is not None:
        return "ALiBi"
    return backend.obstacle(layer.impl)


def outruns_backend(layer: Any) -> bool:
    """Whether our kernel is known to be the faster for this layer's chains at short contexts."""
    return (
        obstacle(layer) is None
        and current_platform.is_cuda()
        and current_platform.is_device_capability(90)
        and layer.head_size <= 128
        and not layer.kv_cache_dtype.startswith("fp8")
    )
