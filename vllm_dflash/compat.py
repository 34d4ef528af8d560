"""The core's one door to vLLM, and every difference between the releases that we support."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import vllm
from torch import Tensor
from vllm.compilation.counter import compilation_counter
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.parallel_state import (
    get_tp_group,
    graph_capture,
    model_parallel_is_initialized,
)
from vllm.platforms import current_platform
from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, gumbel_sample, murmur3_uniform32
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.min_p import apply_min_p

__all__ = [
    "LogprobsTensors",
    "apply_min_p",
    "apply_top_k_top_p",
    "async_copy_to_np",
    "async_tensor_h2d",
    "compute_topk_scores",
    "current_platform",
    "gumbel_noised_argmax",
    "gumbel_sample",
    "murmur3_uniform32",
    "tl",
    "triton",
]

IS_0_35 = vllm.__version__.startswith("0.35.")
BLOCK_BEFORE = -1  # for a checkpoint: the block before that of the request's last token


def record_graphs(
    calls: Sequence[tuple[Any, ...]], config: Any, device: torch.device, warm_up: Callable[[], None]
) -> list[torch.cuda.CUDAGraph]:
    """Each call, a function and its arguments, as a CUDA graph in the pool of vLLM's own."""
    graphs = []
    with graph_capture(device):
        warm_up()  # on the stream of the capture, for which libraries keep workspaces
        # Once: `torch.cuda.graph` would do both before every graph.
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        for function, *arguments in calls:
            graphs.append(graph := torch.cuda.CUDAGraph())
            with capture_pool(current_platform.get_global_graph_pool(), config) as pool:
                graph.capture_begin(pool)
                try:
                    function(*arguments)
                finally:
                    graph.capture_end()
    compilation_counter.num_cudagraph_captured += len(graphs)
    return graphs


def start_compiling_top_k(
    start: Callable[..., None], vocab_size: int, device: torch.device
) -> None:
    """vLLM's kernel for top-k and top-p takes about as long to compile as the model does."""
    from vllm.v1.sample.ops import topk_topp_triton as top_k

    if IS_0_35:  # it has other kernels
        return
    if not top_k.is_supported(vocab_size):
        return
    logits = torch.empty(1, vocab_size, dtype=torch.float32, device=device)
    k = logits.new_empty(1, dtype=torch.int32)
    workspace = top_k.buffers(device, 1, vocab_size)
    sms = top_k.num_sms(device)
    _, arguments = top_k.kernel_args(logits, k, logits.new_empty(1), True, True, workspace, sms)
    start(top_k._filter_kernel, **arguments, **top_k.FILTER_OPTS)


def take_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """Overwrite these with the first tensor-parallel rank's, in one collective.

    It is an all-gather, which vLLM can capture in a graph on every platform.
    """
    if not model_parallel_is_initialized() or (group := get_tp_group()).world_size == 1:
        return
    parts = [each.view(-1).view(torch.int32) for each in tensors]
    sizes = [len(part) for part in parts]
    first = group.all_gather(torch.cat(parts), dim=0)[: sum(sizes)]
    torch._foreach_copy_(parts, first.split(sizes))


def drain_transfers(hooks: Any, scheduled: Any, stock_step: bool) -> None:
    """Let a K/V connector finish reading the blocks that this step reuses, before we draft.

    0.36's own step begins with this. 0.35's does it just before the forward pass, which is after
    our drafter has written; doing it again there finds nothing left to wait for.
    """
    if IS_0_35:
        get_kv_transfer_group().handle_preemptions(scheduled.kv_connector_metadata)
    elif not stock_step:
        hooks.handle_preemptions(scheduled)


def reads_cache_after_output(hooks: Any) -> bool:
    """Whether a K/V connector takes a step's output to mean that its blocks are written."""
    if IS_0_35:  # its connectors do not say
        return True
    return hooks.requires_step_completion


def with_checksums(hooks: Any, output: Any) -> Any:
    """The output, made to wait for the checksums of the K/V that a connector has moved."""
    if IS_0_35:
        return output
    return hooks.add_kv_checksums(output)


def lora_embedding_indices(slots: Tensor, vocab_size: int) -> Tensor:
    """What vLLM's LoRA embedding reads to find each row's adapter."""
    return slots * vocab_size if IS_0_35 else slots


def prefill_checkpoints(
    scheduled: Any,
    req_ids: Sequence[str],
    group_id: int,
    chunks: dict[int, tuple[int, int]],
    block_size: int,
    config: Any,
) -> np.ndarray:
    """Where the prefix cache expects a recurrent state from inside a prompt chunk.

    `chunks` has each chunk's end and length, by batch position. The result is [requests, 2]: the
    chunk's tokens before the checkpoint, or 0 for none, and the block that takes the state.
    """
    found = np.zeros((len(req_ids), 2), dtype=np.int32)
    if not IS_0_35:
        named = (scheduled.mamba_prefill_checkpoints or {}).get(group_id, {})
        for position in chunks:
            found[position] = named.get(req_ids[position], 0)
        return found

    from vllm.model_executor.layers.mamba.abstract import get_kv_cache_checkpoint_alignment
    from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

    cache = config.cache_config
    alignment = get_kv_cache_checkpoint_alignment(config)
    if chunks and alignment is not None and cache.cache_hit_alignment_tokens is not None:
        ends, lengths = map(list, zip(*chunks.values(), strict=True))
        found[list(chunks), 0], _ = compute_mamba_prefill_checkpoints(
            ends,
            lengths,
            cache.hash_block_size,
            block_size,
            alignment,
            cache.cache_hit_alignment_tokens,
            config.num_hash_lookahead_tokens,
        )
        found[:, 1] = BLOCK_BEFORE
    return found
