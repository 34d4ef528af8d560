"""Compiles a mixture of experts' kernel at start-up, for the steps that are too large for a graph.

vLLM would compile each variant when a step first needs it, which stalls every request for seconds.
"""

from typing import TYPE_CHECKING

from vllm_dflash.model_executor.sizes import ladder, token_sizes

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

ALIGNMENT = 16  # Triton compiles anew by whether each integer argument is a multiple of this


def variant_sizes(captured: int, most: int, experts: int, per_token: int) -> list[int]:
    """Token counts above `captured` that between them meet every variant, largest first."""
    # vLLM's tile sizes are tuned at two batch sizes to each doubling.
    tops = {min(captured + ALIGNMENT, most), *ladder(most, 2)}
    sizes = {}
    for top in tops:
        for size in range(max(captured, top - ALIGNMENT) + 1, top + 1):
            routed = size * per_token  # the kernel is given this, and this padded for each expert
            sizes[top, routed % ALIGNMENT == 0, (routed - experts) % ALIGNMENT == 0] = size
    return sorted(set(sizes.values()), reverse=True)


def compile_experts(runner: "GPUModelRunner") -> None:
    config, model = runner.vllm_config, runner.model_config
    if not (model.is_moe and config.kernel_config.enable_jit_warmup):
        return
    routing = model.get_num_experts(), model.get_num_experts_per_tok()
    for size in variant_sizes(token_sizes(config)[-1], runner.max_num_tokens, *routing):
        runner._dummy_run(size, skip_eplb=True)
