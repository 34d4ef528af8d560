"""The target model as the captured step sees it: see `interfaces.Target`."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_dflash.model_executor.models.hybrids.recurrence import Recurrence
from vllm_dflash.model_executor.models.mrope import Mrope
from vllm_dflash.model_executor.worker.captured.latent import SparseCache, make_cache
from vllm_dflash.model_executor.worker.captured.lora import Adapters
from vllm_dflash.model_executor.worker.captured.ranks import Ranks
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.policy.plan import Limits
from vllm_dflash.spec_decode.policy.shapes import pad
from vllm_dflash.spec_decode.step.interfaces import Kernel, Shape, Target

# Up to these, our attention kernel's small tiles win.
SHORT_CONTEXT = 768
SHORT_PROMPT = 512


class TargetModel(Target):
    def __init__(
        self, runner: GPUModelRunner, batch: Batch, limits: Limits, recurrence: Recurrence | None
    ) -> None:
        self.runner = runner
        self.limits = limits
        self.cache = make_cache(runner, batch, limits)
        self.recurrence = recurrence
        state = runner.model_state
        assert isinstance(state, DefaultModelState), "other model states take the fallback"
        self.mrope = Mrope(state.rope_state) if state.rope_state else None
        self.adapters = Adapters(runner, batch) if runner.lora_config else None
        self.ranks = Ranks(runner) if runner.dp_size > 1 else None
        # Whether each set of graphs has the LoRA kernels, for a batch with adapters and without.
        self.lora_cases = [False]
        if self.adapters:
            self.lora_cases = [True, not runner.compilation_config.cudagraph_specialize_lora]

    def shape(
        self, num_tokens: int, max_query_len: int, tree: bool, mean_context: float, lora: bool
    ) -> Shape | None:
        if num_tokens > self.limits.token_sizes[-1]:
            return None
        size = pad(self.limits.token_sizes, num_tokens)
        lora = lora or self.lora_cases[-1]
        short = mean_context <= SHORT_CONTEXT and max_query_len <= SHORT_PROMPT
        decode = self.limits.max_draft_len + 1
        decoding = max_query_len <= decode and size <= self.limits.max_requests * decode
        cache = self.cache
        short &= not isinstance(cache, SparseCache)  # one kernel serves all its contexts
        faster = (short and cache.takes_short) or (decoding and cache.takes_decoding)
        if tree or cache.portable or faster:
            return Shape(size, size, Kernel.SHORT if short else Kernel.LONG, lora)
        if cache.single_row_graphs and max_query_len == 1 and size <= self.limits.max_requests:
            return Shape(size, 1, Kernel.BACKEND, lora)
        # FlashAttention sizes its tiles for the longest request, so prompts get their own graphs.
        return Shape(size, min(decode, size) if decoding else size, Kernel.BACKEND, lora)

    def shapes(self) -> Iterator[Shape]:
        limits = self.limits
        length = self.runner.max_model_len
        for size in reversed(limits.token_sizes):
            # Another data-parallel rank's step can pad a tree's to any size.
            fits = size <= limits.tree_tokens or self.ranks is not None
            trees = {False, bool(limits.tree_nodes) and fits}
            steps = [(1, tree, context) for tree in sorted(trees) for context in (0.0, length)]
            steps += [(longest, False, math.inf) for longest in (size, min(size, 2), 1)]
            shapes = (
                self.shape(size, longest, tree, context, lora)
                for lora, (longest, tree, context) in product(self.lora_cases, steps)
            )
            yield from filter(None, dict.fromkeys(shapes))

    def prepare(self, rows: Rows, num_tokens: int, lora: bool) -> None:
        self.cache.locate(rows, num_tokens)
        if self.mrope:
            self.mrope.fill(rows, self.cache.batch, num_tokens)
        if self.adapters:
            self.adapters.select_for_tokens(rows.request[:num_tokens], lora)
        if self.runner.uses_inputs_embeds:  # a multimodal target takes embeddings, for text too
            self.runner.model_state.dummy_inputs_embeds(num_tokens, rows.input_ids[:num_tokens])
        if self.runner.parallel_config.enable_eplb:
            # Padding must not count as load on the experts. Only the device knows where it starts.
            real: Any = rows.query_start_loc[self.cache.batch.max_num_reqs]
            self.runner.eplb.prepare_forward(self.runner.model_config, real)

    def forward(self, rows: Rows, shape: Shape) -> tuple[Tensor, list[Tensor]]:
        runner = self.runner
        num_tokens = shape.num_tokens
        embeds = None
        metadata = self.cache.metadata(rows, shape)
        if self.recurrence:
            metadata |= self.recurrence.metadata(rows, shape)
        if self.adapters:
            self.adapters.switch(shape.lora)
        if runner.uses_inputs_embeds:
            embeds = runner.model_state.dummy_inputs_embeds(num_tokens)
        takes_ids = embeds is None or requires_raw_input_tokens(runner.model)
        positions = self.mrope.positions(num_tokens) if self.mrope else rows.positions[:num_tokens]
        capturing = torch.cuda.is_current_stream_capturing()
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=num_tokens,
            num_tokens_across_dp=self.ranks.counts(num_tokens) if self.ranks else None,
            cudagraph_runtime_mode=CUDAGraphMode.FULL if capturing else CUDAGraphMode.NONE,
            slot_mapping=self.cache.slots(num_tokens),
            is_padding=rows.is_padding[:num_tokens],
        ):
            output = runner.model(
                input_ids=rows.input_ids[:num_tokens] if takes_ids else None,
                positions=positions,
                inputs_embeds=embeds,
                intermediate_tensors=None,
            )
        return output if runner.use_aux_hidden_state_outputs else (output, [])

    def compute_logits(self, hidden_states: Tensor, request: Tensor, lora: bool) -> Tensor:
        runner = self.runner
        if self.adapters:
            self.adapters.select_for_logits(request, lora)
        logits = runner.model_state.compute_sample_logits(hidden_states)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, float("-inf"))
        return logits

    def commit(self, rows: Rows, verdict: Verdict, num_reqs: int) -> None:
        self.cache.commit(verdict, num_reqs)
        if self.recurrence:
            self.recurrence.commit(rows, verdict, num_reqs)
