"""The settings that lie outside `SpeculativeConfig`: worker, scheduler, back end, graph sizes."""

from dataclasses import replace

import torch
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_dflash.model_executor.config import refusals
from vllm_dflash.model_executor.sizes import choose_graph_sizes
from vllm_dflash.options import METHOD
from vllm_dflash.settings import ATTRIBUTE, Settings, settings_of

logger = init_logger(f"vllm.{__name__}")


def finish(config: VllmConfig) -> None:
    """Runs while the fields that the user left unset are still None."""
    # vLLM validates again each time it derives a config, such as the drafter's, from this one.
    if settings_of(config) is None or config.scheduler_config.scheduler_cls == refusals.SCHEDULER:
        return
    spec = config.speculative_config
    assert spec is not None
    refusals.refuse_engine(config)
    if config.watermark_config is not None:
        delegate(spec, "watermarking is on")
    settings: Settings = getattr(spec, ATTRIBUTE)
    if settings.drafter:
        _require_weights(config, spec, settings)
        if not settings.delegated and spec.attention_backend is None:
            spec.attention_backend = _draft_backend(config, spec)
    config.parallel_config.worker_cls = refusals.WORKER
    config.scheduler_config.scheduler_cls = refusals.SCHEDULER

    if config.model_config.hf_config.model_type.startswith("lfm2"):
        from vllm_dflash.model_executor.models import lfm2

        lfm2.install(config.model_config)
    choose_graph_sizes(config)


def delegate(spec: SpeculativeConfig, reason: str) -> None:
    """Has vLLM's own speculator draft, under our policy."""
    settings: Settings = getattr(spec, ATTRIBUTE)
    if settings.drafter is None:
        raise ValueError(
            f"{METHOD} cannot copy text when {reason}, and this target has no drafter. "
            'Name one in "model", or use "method": "ngram".'
        )
    if settings.delegated:
        return
    logger.info(
        "%s: vLLM's own speculator drafts, so tree, copy and draft_window are off: %s.",
        METHOD,
        reason,
    )
    spec.num_speculative_tokens = settings.depth
    chains = replace(settings, reach=settings.depth, tree=0, copy=False, delegated=True)
    setattr(spec, ATTRIBUTE, chains)


def _require_weights(config: VllmConfig, spec: SpeculativeConfig, settings: Settings) -> None:
    load_format = (spec.draft_load_config or config.load_config).load_format
    absent = settings.drafter is not None and settings.drafter.weights == "absent"
    if absent and load_format in ("auto", "hf", "safetensors"):
        raise ValueError(
            f"The drafter {spec.model!r} has no *.safetensors or pytorch_model.bin. "
            "For random weights, add --load-format dummy."
        )


def _draft_backend(config: VllmConfig, spec: SpeculativeConfig) -> AttentionBackendEnum:
    if config.attention_config.backend in refusals.DRAFT_BACKENDS:
        return config.attention_config.backend
    draft = spec.draft_model_config
    cache_dtype = spec.kv_cache_dtype or config.cache_config.cache_dtype
    flash = (
        current_platform.is_cuda()
        and current_platform.has_device_capability(80)
        and draft.dtype in (torch.float16, torch.bfloat16)
        and draft.get_head_size() in range(8, 257, 8)
        and (
            cache_dtype in ("auto", "float16", "bfloat16")
            or (cache_dtype in ("fp8", "fp8_e4m3") and current_platform.is_device_capability(90))
        )
    )
    return AttentionBackendEnum.FLASH_ATTN if flash else AttentionBackendEnum.TRITON_ATTN
