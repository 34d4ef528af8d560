"""Compiles kernels at start-up. One that a step met first would stall every request for seconds."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from vllm import envs
from vllm.platforms import current_platform

from vllm_dflash.model_executor.sizes import ladder, token_sizes
from vllm_dflash.spec_decode.kernels.background import BackgroundCompiler
from vllm_dflash.spec_decode.step.graphs import Call
from vllm_dflash.spec_decode.step.interfaces import Shape

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

ALIGNMENT = 16  # Triton compiles anew by whether each integer argument is a multiple of this
LORA_LARGE = 128  # from this many tokens on, vLLM's LoRA kernels take other tiles


def compile_threads() -> int:
    """As many as vLLM takes. AMD's compiler can abort when several threads run it."""
    return envs.VLLM_TRITON_JIT_WARMUP_NUM_THREADS if current_platform.is_cuda() else 1


def run_once(calls: Iterable[Call], compiler: BackgroundCompiler, device: torch.device) -> None:
    """Before their capture, on an empty batch: kernels compile, and libraries set themselves up."""
    if device.type == "cuda":  # the emulator has nothing to compile
        with compiler.empty_batch():
            for function, *arguments in worth_running(calls) if compiler.enabled else calls:
                function(*arguments)
    compiler.finish()


def worth_running(calls: Iterable[Call]) -> Iterator[Call]:
    """A pass of the target is slow to launch, and most sizes differ only in their matrix products.

    So each size runs with one of its ways to attend, and only a few sizes run with them all.
    """
    sizes: dict[int, set[bool]] = {}  # with and without adapters, the largest first
    for call in calls:
        if isinstance(shape := call[-1], Shape):
            size = shape.num_tokens
            seen = sizes.setdefault(size, set())
            if shape.lora in seen and size.bit_count() > 1 and len(sizes) > 1:
                continue
            seen.add(shape.lora)
        yield call


def expert_sizes(captured: int, most: int, experts: int, per_token: int) -> list[int]:
    """Token counts above `captured` that between them meet every variant, largest first."""
    # vLLM's tile sizes are tuned at two batch sizes to each doubling.
    tops = {min(captured + ALIGNMENT, most), *ladder(most, 2)}
    sizes = {}
    for top in tops:
        for size in range(max(captured, top - ALIGNMENT) + 1, top + 1):
            routed = size * per_token  # the kernel is given this, and this padded for each expert
            sizes[top, routed % ALIGNMENT == 0, (routed - experts) % ALIGNMENT == 0] = size
    return sorted(set(sizes.values()), reverse=True)


def adapter_sizes(captured: int, most: int) -> list[int]:
    """Likewise for LoRA. No large graph has a size that is not a multiple of the alignment."""
    sizes = range(min(max(captured, LORA_LARGE) + ALIGNMENT, most), captured, -1)
    variants = {(size >= LORA_LARGE, size % ALIGNMENT == 0): size for size in sizes}
    return sorted(variants.values(), reverse=True)


def compile_large_steps(runner: "GPUModelRunner") -> None:
    """The kernels of experts and adapters, for steps too large for a graph."""
    config = runner.vllm_config
    model = runner.model_config
    if not config.kernel_config.enable_jit_warmup:
        return
    span = (token_sizes(config)[-1], runner.max_num_tokens)
    sizes = set()
    if model.is_moe:
        sizes.update(expert_sizes(*span, model.get_num_experts(), model.get_num_experts_per_tok()))
    if runner.lora_config:
        sizes.update(adapter_sizes(*span))
    for size in sorted(sizes, reverse=True):
        runner._dummy_run(size, skip_eplb=True)
