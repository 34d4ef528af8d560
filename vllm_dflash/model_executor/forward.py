"""The target's forward pass on fixed buffers, with one graph per shape."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, ModelCudaGraphManager

from vllm_dflash.model_executor.attention.recurrence import Recurrence
from vllm_dflash.model_executor.attention.target import Kernel, Shape, TargetAttention
from vllm_dflash.model_executor.graphs import Graphs
from vllm_dflash.spec_decode.policy.plan import Limits
from vllm_dflash.spec_decode.policy.shapes import pad

if TYPE_CHECKING:
    from vllm_dflash.model_executor.runner import Runner

# Up to these, our attention kernel's small tiles win.
SHORT_CONTEXT, SHORT_PROMPT = 768, 512


class Forward:
    def __init__(
        self,
        runner: "Runner",
        limits: Limits,
        attention: TargetAttention,
        recurrence: Recurrence | None,
        features: Tensor,
    ) -> None:
        self.runner, self.limits = runner, limits
        self.attention, self.recurrence = attention, recurrence
        self.features = self.hidden = features  # what the drafter reads; what the head reads
        if runner.use_aux_hidden_state_outputs:
            self.hidden = features.new_zeros(len(features), runner.model_config.get_hidden_size())

    def shape(
        self, tokens: int, longest: int, tree: bool = False, context: float = math.inf
    ) -> Shape | None:
        """The shape that serves a step, if it is not too large. `context` is the mean."""
        if tokens > self.limits.token_sizes[-1]:
            return None
        size = pad(self.limits.token_sizes, tokens)
        short = context <= SHORT_CONTEXT and longest <= SHORT_PROMPT
        if tree or (short and self.attention.takes_chains):
            return Shape(size, size, Kernel.SHORT if short else Kernel.LONG)
        decode = self.limits.reach + 1
        # FlashAttention sizes its tiles for the longest request, so prompts get their own graphs.
        decoding = longest <= decode and size <= self.limits.max_requests * decode
        return Shape(size, min(decode, size) if decoding else size)

    def shapes(self) -> Iterator[Shape]:
        limits, length = self.limits, self.runner.max_model_len
        for size in reversed(limits.token_sizes):
            trees = {False, bool(limits.tree_nodes) and size <= limits.tree_tokens}
            steps = [(1, tree, context) for tree in sorted(trees) for context in (0.0, length)]
            steps += [(size, False, math.inf), (1, False, math.inf)]
            yield from filter(None, dict.fromkeys(self.shape(size, *step) for step in steps))

    def embed(self, tokens: int) -> None:
        """A multimodal target takes embeddings, for text too."""
        self.runner.model_state.dummy_inputs_embeds(tokens, self.attention.rows.input_ids[:tokens])

    def run(self, shape: Shape) -> None:
        runner, rows, tokens = self.runner, self.attention.rows, shape.tokens
        metadata = self.attention.metadata(shape)
        if self.recurrence is not None:
            metadata |= self.recurrence.metadata(tokens, shape.kernel is not Kernel.BACKEND)
        embeds = (
            runner.model_state.dummy_inputs_embeds(tokens) if runner.uses_inputs_embeds else None
        )
        takes_ids = embeds is None or requires_raw_input_tokens(runner.model)
        capturing = torch.cuda.is_current_stream_capturing()
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=tokens,
            cudagraph_runtime_mode=CUDAGraphMode.FULL if capturing else CUDAGraphMode.NONE,
            slot_mapping=self.attention.slots(tokens),
            is_padding=rows.is_padding[:tokens],
        ):
            output = runner.model(
                input_ids=rows.input_ids[:tokens] if takes_ids else None,
                positions=rows.positions[:tokens],
                inputs_embeds=embeds,
                intermediate_tensors=None,
            )
        if runner.use_aux_hidden_state_outputs:
            output, taps = output
            torch.cat(taps, dim=-1, out=self.features[:tokens])
        self.hidden[:tokens] = output


class SharedGraphs(ModelCudaGraphManager):
    """Lets vLLM's general step replay our forward graphs, so that none is captured twice."""

    def __init__(self, forward: Forward, graphs: Graphs) -> None:
        runner = forward.runner
        super().__init__(runner.vllm_config, runner.device, CUDAGraphMode.NONE, {1: 1})
        self.forward, self.ours = forward, graphs

    def needs_capture(self) -> bool:
        return self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE

    def capture(self, *args: Any, **kwargs: Any) -> None:
        """The runner's speculator captures these along with the rest of the step."""

    def dispatch(
        self,
        num_reqs: int,
        num_tokens: int,
        uniform_token_count: int | None,
        num_active_loras: int,
        max_query_len: int | None = None,
        num_ubatches: int = 1,
    ) -> BatchExecutionDescriptor:
        shape = self.forward.shape(num_tokens, max_query_len or num_tokens)
        if shape is None or (self.forward.run, shape) not in self.ours.captured:
            return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs)
        requests = min(shape.tokens, self.max_num_reqs)
        return BatchExecutionDescriptor(
            CUDAGraphMode.FULL, shape.tokens, requests, max_query_len=shape.longest
        )

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> Any:
        forward, tokens = self.forward, desc.num_tokens
        self.ours.run(forward.run, Shape(tokens, desc.max_query_len or tokens))
        if forward.hidden is forward.features:
            return forward.hidden[:tokens]
        return forward.hidden[:tokens], [forward.features[:tokens]]
