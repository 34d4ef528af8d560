"""Whether a drafter that we picked leaves the engine enough GPU memory to start.

The drafter must be settled before any weights load, so this is an estimate from the checkpoints'
headers and the configs. It errs towards too much: a drafter that barely fits leaves a cache too
small for it to pay.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_dflash.model_executor.cache_dtype import cache_dtype
from vllm_dflash.model_executor.config import sources
from vllm_dflash.settings import SETTINGS
from vllm_dflash.spec_decode.chunks import chunk_rows

GIB = 1 << 30
RUNTIME_BYTES = 2 * GIB  # the CUDA context, libraries' workspaces, graphs and our buffers
# Bytes for each logit: of a chunk, in the graphs and again on the fallback; and of each request,
# for its penalties and its rows on the fallback.
CHUNK_BYTES = 12
REQUEST_BYTES = 10
HIDDEN_STATES = 20  # alive at once for each token of the largest step
_UNQUANTIZED = ("F32", "F16", "BF16")


def require_room(spec: SpeculativeConfig, config: VllmConfig) -> None:
    if (card := card_bytes()) is None or config.offload_config.prefetch.offload_group_size:
        return
    target_weights, drafter_weights = _weights(spec, config)
    target_weights -= config.offload_config.uva.cpu_offload_gb * GIB
    if target_weights <= 0:  # the headers cannot be read
        return
    cache = config.cache_config
    if cache.kv_cache_memory_bytes:
        budget = card
        target_cache = cache.kv_cache_memory_bytes
        drafter_cache = 0
    else:
        # vLLM has yet to turn the extensible cache on, which takes the whole card by default.
        whole = cache.gpu_memory_utilization is None and cache.enable_extensible_kv_cache is None
        budget = card * (1 if whole else cache.resolved_gpu_memory_utilization)
        target_cache, drafter_cache = _caches(spec, config)
    if target_weights + target_cache > budget:
        # Either plain decoding would not start, or this cache is smaller than its config suggests.
        target_cache = drafter_cache = 0
    needed = target_weights + target_cache + drafter_weights + drafter_cache + _working(config)
    if target_weights < budget < needed:
        raise ValueError(
            f"with it the engine would need about {needed / GIB:.1f} GiB, and has "
            f"{budget / GIB:.1f}. Lower --max-model-len or --max-num-seqs to make room, or name it "
            'in "model" to try it anyway.'
        )


def card_bytes() -> int | None:
    """None where this process sees no GPU."""
    if not current_platform.is_cuda_alike():
        return None
    try:
        return current_platform.get_device_total_memory()
    except Exception:  # NVML has errors of its own
        return None


def _weights(spec: SpeculativeConfig, config: VllmConfig) -> tuple[float, float]:
    """The target's bytes and the drafter's, on one rank."""
    target = config.model_config
    draft = spec.draft_model_config
    own = sources.weight_headers(target.model, target.revision)
    if draft.model == target.model:
        layers = target.get_total_num_hidden_layers()
        drafters = {name: own.pop(name) for name in list(own) if sources.is_mtp(name, layers)}
    else:
        drafters = sources.weight_headers(draft.model, draft.revision)
    copies = 1.5 if SETTINGS.of(spec).options.draft_fp8 else 1
    return (
        _loaded_bytes(own, target, config.parallel_config),
        _loaded_bytes(drafters, draft, spec.draft_parallel_config) * copies,
    )


def _loaded_bytes(
    headers: Mapping[str, Any], model: ModelConfig, parallel: ParallelConfig
) -> float:
    quantized_on_load = model.quantization and not model.model_arch_config.quantization_config
    total = 0.0
    for name, header in headers.items():
        start, end = header["data_offsets"]
        size = end - start
        if header["dtype"] in _UNQUANTIZED:
            shrinks = quantized_on_load and ".layers." in name
            size = math.prod(header["shape"]) * (1 if shrinks else model.dtype.itemsize)
        total += size / (parallel.data_parallel_size if ".experts." in name else 1)
    return total / parallel.tensor_parallel_size


def _caches(spec: SpeculativeConfig, config: VllmConfig) -> tuple[int, int]:
    """The target's bytes and the drafter's for one longest request, which vLLM needs to start."""
    layers = list(_layer_caches(config, config.model_config, config.parallel_config))
    if spec.method == "mtp":  # its config counts the target's layers, or none
        return sum(layers), sum(layers) // max(len(layers), 1)
    drafters = _layer_caches(config, spec.draft_model_config, spec.draft_parallel_config)
    return sum(layers), sum(drafters)


def _layer_caches(
    config: VllmConfig, model: ModelConfig, parallel: ParallelConfig
) -> Iterator[int]:
    target = config.model_config
    step_tokens = config.scheduler_config.max_num_batched_tokens
    length = target.max_model_len
    if target.original_max_model_len == -1:  # vLLM shortens it to what fits
        length = min(length, step_tokens)
    window = min(length, (model.get_sliding_window() or length) + step_tokens)
    unquantized = cache_dtype(config.cache_config, target) in ("auto", "float16", "bfloat16")
    value_bytes = (model.dtype.itemsize if unquantized else 1) * (1 if model.use_mla else 2)

    text = model.hf_text_config
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    layers = range(model.get_total_num_hidden_layers())  # a drafter may copy its target's kinds
    for index, kind in zip(layers, kinds or repeat("attention"), strict=False):
        if "attention" in kind and "linear" not in kind:
            layer = model.model_arch_config[index]
            values = model.get_num_kv_heads(parallel, layer) * layer.head_size
            yield (window if "sliding" in kind else length) * values * value_bytes


def _working(config: VllmConfig) -> int:
    """Graphs and activations."""
    model = config.model_config
    scheduler = config.scheduler_config
    vocab = model.get_vocab_size()
    logits = (CHUNK_BYTES * chunk_rows(vocab) + REQUEST_BYTES * scheduler.max_num_seqs) * vocab
    states = HIDDEN_STATES * scheduler.max_num_batched_tokens * model.get_hidden_size()
    return RUNTIME_BYTES + logits + states * model.dtype.itemsize
