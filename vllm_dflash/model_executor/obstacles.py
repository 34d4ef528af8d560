"""The settings that keep an engine off the captured step, each with the flag to change.

These need only the config, so `vllm-dflash check` sees them too. `limits.py` adds what only a
loaded model shows.
"""

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_dflash.model_executor.config.resolve import DELEGATION
from vllm_dflash.model_executor.transfer import has_connector, runs_between_layers
from vllm_dflash.settings import Settings

CUSTOM_PROCESSOR = "a custom logits processor (--logits-processors, or an installed plugin)"


def setting_obstacle(config: VllmConfig, settings: Settings) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    delegation = getattr(config.speculative_config, DELEGATION, None)
    reasons = {
        f"vLLM's own speculator ({delegation})": settings.delegated,
        # Our attention rounds in its own way.
        "batch invariance (VLLM_BATCH_INVARIANT)": envs.VLLM_BATCH_INVARIANT,
        "context parallelism (--decode-context-parallel-size, --prefill-context-parallel-size)": (
            max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
        ),
        "elastic expert parallelism (--enable-elastic-ep)": parallel.enable_elastic_ep,
        "fault tolerance (--enable-fault-tolerance)": parallel.enable_fault_tolerance,
        "micro-batches (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "a K/V connector that works between layers (--kv-transfer-config)": (
            runs_between_layers(config)
        ),
        "a K/V connector on recurrent layers (--kv-transfer-config, --kv-offloading-size)": (
            has_connector(config) and model.is_hybrid
        ),
        "an encoder cache connector (--ec-transfer-config)": config.ec_transfer_config is not None,
        "auxiliary outputs (--aux-output-config)": config.aux_output_config.enabled,
        "sampling masks (--return-sampling-mask)": model.return_sampling_mask,
        CUSTOM_PROCESSOR: model.logits_processors,
        "counting NaNs (VLLM_COMPUTE_NANS_IN_LOGITS)": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        "replaying traces (--enable-trace-replay)": model.enable_trace_replay,
        "weight prefetching (--offload-group-size)": (
            config.offload_config.prefetch.offload_group_size > 0
        ),
        "piecewise graphs alone (cudagraph_mode in --compilation-config)": (
            config.compilation_config.cudagraph_mode == CUDAGraphMode.PIECEWISE
        ),
        "fast prefill (--kv-sharing-fast-prefill)": config.cache_config.kv_sharing_fast_prefill,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def backend_obstacle(name: str) -> str:
    return f"the {name} back end (use --attention-backend TRITON_ATTN, or FLASH_ATTN on Hopper)"
