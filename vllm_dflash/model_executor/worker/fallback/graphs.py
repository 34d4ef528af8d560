"""The fallback's own forward graphs, where it cannot replay the captured step's."""

import time
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.attention.backends import backend_of
from vllm_dflash.model_executor.attention.graphs import capturable_widths
from vllm_dflash.model_executor.attention.target_cache import target_groups
from vllm_dflash.model_executor.connectors import has_connector
from vllm_dflash.model_executor.sizes import spare_sizes


def plan_graphs_per_width(runner: GPUModelRunner, widths: dict[int, int]) -> None:
    """For an engine with no captured step. `widths` has the largest batch of each."""
    config = runner.vllm_config
    widths = capturable_widths(runner, widths)
    # Data-parallel ranks choose their own widths, so they need graphs that take any.
    support = get_attn_cg_support(runner.attn_groups, config).min_cg_support
    takes_any = support == AttentionCGSupport.ALWAYS
    ragged = runner.dp_size > 1 and takes_any
    mode = runner.compilation_config.cudagraph_mode
    cases = runner.lora_capture_cases
    whole_prompts = takes_any and _replays_prompts(runner)
    manager = ModelCudaGraphManager(
        config,
        runner.device,
        CUDAGraphMode.FULL_DECODE_ONLY if whole_prompts else mode,
        {runner.decode_query_len: runner.max_num_reqs} if ragged else widths,
        lora_capture_cases=cases,
        varlen_decode=ragged,
        ubatch_runner=runner.ubatch_runner,
    )
    if whole_prompts:
        prompts = ModelCudaGraphManager(config, runner.device, CUDAGraphMode.FULL, {1: 1}, cases)
        patches.add_graphs(manager, prompts)
    patches.replace_part(runner, "cudagraph_manager", manager)
    if (first := getattr(runner.speculator, "prefill_cudagraph_manager", None)) is not None:
        # The first pass of vLLM's speculator runs over the target's rows.
        lens = manager.decode_max_reqs
        first = type(first)(config, runner.device, first.cudagraph_mode, lens, varlen_decode=ragged)
        patches.replace_part(runner.speculator, "prefill_cudagraph_manager", first)


def _replays_prompts(runner: GPUModelRunner) -> bool:
    """Whether a step with a prompt gets a whole graph, as under `cudagraph_mode: FULL`.

    On piecewise graphs the host launches each layer's attention, and a short step waits for it.
    """
    model = runner.model_config
    mode = runner.compilation_config.cudagraph_mode
    needs_the_host = (
        has_connector(runner.vllm_config),
        runner.use_dcp or runner.pcp_manager or runner.ubatch_runner,
        runner.cache_config.kv_sharing_fast_prefill,
        type(runner.model_state) is not DefaultModelState,
        runner.supports_mm_inputs,  # see `SharedGraphs.expect`
        model.is_mm_prefix_lm or model.rswa_window is not None,
    )
    known = all(backend_of(group.backend) for group in target_groups(runner))
    return mode.separate_routine() and known and not any(needs_the_host)


class SpareGraphs(ModelCudaGraphManager):
    """On the portable path: the back end's kernel, in a few sizes. Most steps never need them."""

    def __init__(self, runner: GPUModelRunner, widths: dict[int, int]) -> None:
        config = runner.vllm_config
        compilation = runner.compilation_config
        mode = compilation.cudagraph_mode
        cases = runner.lora_capture_cases
        widths = capturable_widths(runner, widths)
        with patches.graph_sizes(compilation, *spare_sizes(config)):
            super().__init__(config, runner.device, mode, widths, lora_capture_cases=cases)
        self.bytes, self.seconds = 0, 0.0  # that capturing took

    def needs_capture(self) -> bool:
        """Our graphs are captured along with these, even if the back end allows none."""
        return self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE

    def capture(self, *args: Any, **kwargs: Any) -> None:
        free = _free_memory()
        started = time.perf_counter()
        super().capture(*args, **kwargs)
        self.bytes = max(free - _free_memory(), 0)
        self.seconds = time.perf_counter() - started

    def describe(self) -> str:
        piecewise = len(self._capture_descs.get(CUDAGraphMode.PIECEWISE, ()))
        return (
            f"{len(self.graphs)} whole and {piecewise} piecewise graphs of the back end's kernel "
            f"took {self.bytes / 2**20:,.0f} MiB and {self.seconds:.0f} s"
        )


def _free_memory() -> int:
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info()[0]
