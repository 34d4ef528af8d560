"""How many rows the recurrent layers can keep from a step's forward pass until its commit.

A row takes about 1% of a request's state, and the memory comes out of the K/V cache. A small cache
holds few requests, so it needs few rows: they get a fixed share of it.
"""

from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group
from vllm.platforms import current_platform

from vllm_dflash.model_executor import sizes as graph_sizes
from vllm_dflash.spec_decode.kernels.recurrent.pages import Scratch, Sizes

CACHE_SHARE = 0.03  # enough for about 3 rows a request, even if the cache held nothing but states
MIN_ROWS = 256  # up to about here a forward pass waits for its weights, and more rows cost little


def make_scratch(
    config: VllmConfig, sizes: Sizes, num_layers: int, device: torch.device
) -> Scratch:
    """For all layers, which are the first dimension. Call it once the weights are loaded."""
    dtype = config.model_config.dtype
    keys = sizes.HK * sizes.K
    values = sizes.HV * sizes.V
    row_bytes = num_layers * ((sizes.channels + keys + values) * dtype.itemsize + sizes.HV * 4)
    rows = num_rows(config, int(CACHE_SHARE * _cache_bytes(config, device)) // row_bytes)
    zeros = partial(torch.zeros, num_layers, rows, dtype=dtype, device=device)
    return Scratch(
        inputs=zeros(sizes.channels),
        keys=zeros(keys),
        updates=zeros(values),
        decays=zeros(sizes.HV, dtype=torch.float32),
    )


def num_rows(config: VllmConfig, affordable: int) -> int:
    scheduler = config.scheduler_config
    token_sizes = graph_sizes.token_sizes(config)
    widest = scheduler.max_num_seqs * (config.num_speculative_tokens + 1)
    useful = max(graph_sizes.MAX_TOKENS, 2 * scheduler.max_num_seqs)
    on_fallback = min(widest, useful, scheduler.max_num_batched_tokens)
    if (most := max(on_fallback, token_sizes[-1])) <= max(affordable, MIN_ROWS):
        return most
    # A step is padded to a graph's size anyway.
    return max(size for size in (MIN_ROWS, *token_sizes) if size <= max(affordable, MIN_ROWS))


def _cache_bytes(config: VllmConfig, device: torch.device) -> int:
    """A little more than the cache will get. It is the same on every rank."""
    cache = config.cache_config
    if cache.kv_cache_memory_bytes:
        return cache.kv_cache_memory_bytes
    used = current_platform.get_current_memory_usage(device)
    free, total = torch.accelerator.get_memory_info(device)  # other processes may hold some
    allowed = int(total * cache.resolved_gpu_memory_utilization - used)
    left = torch.tensor([min(allowed, free)], device="cpu")
    torch.distributed.all_reduce(left, torch.distributed.ReduceOp.MIN, get_tp_group().cpu_group)
    return int(left)
