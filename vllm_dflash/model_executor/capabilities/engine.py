"""The engine's settings that the captured step does not serve, each with its flag."""

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_dflash.model_executor.capabilities.support import Support, first_reason
from vllm_dflash.model_executor.connectors import runs_between_layers
from vllm_dflash.settings import Settings

CUSTOM_PROCESSOR = "a custom logits processor (--logits-processors, or an installed plugin)"
SHARDED_SAMPLING = "batch-sharded sampling (--enable-batch-sharded-sampling)"
BUILT_IN_PROCESSORS = 3  # biases, penalties and bad words


def expected(config: VllmConfig, settings: Settings) -> Support:
    model = config.model_config
    parallel = config.parallel_config
    reasons = {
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
    return Support(fallback=first_reason(reasons))


def loaded(runner: GPUModelRunner, settings: Settings) -> Support:
    assert runner.sampler is not None
    reasons = {
        SHARDED_SAMPLING: runner.batch_sharder is not None,
        "expert parallelism that checks for faults (--all2all-backend)": runner.check_ep_fault,
        CUSTOM_PROCESSOR: len(runner.sampler.logits_processors) > BUILT_IN_PROCESSORS,
    }
    return Support(expected(runner.vllm_config, settings).fallback or first_reason(reasons))
