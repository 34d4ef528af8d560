"""The captured step. Each stage replays graphs on the step's own buffers, and waits for nothing."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dflash.compat import async_copy_to_np
from vllm_dflash.spec_decode.buffers import LogitsRows, Rows
from vllm_dflash.spec_decode.chunks import chunk_rows, even_chunks
from vllm_dflash.spec_decode.kernels.drafting.successor_notes import Verified
from vllm_dflash.spec_decode.kernels.verify.accept import accept, advance
from vllm_dflash.spec_decode.kernels.verify.layout import lay_out
from vllm_dflash.spec_decode.policy.plan import Limits, Policy
from vllm_dflash.spec_decode.policy.shapes import pad
from vllm_dflash.spec_decode.step.drafting import Drafting
from vllm_dflash.spec_decode.step.graphs import Call, Graphs
from vllm_dflash.spec_decode.step.interfaces import Demand, Shape, StepInputs, Target
from vllm_dflash.spec_decode.step.logprobs import Scores, score_output
from vllm_dflash.spec_decode.step.sampling import HostMasks, Sampler, SamplingMode


class HiddenStates(NamedTuple):
    """The target's, by row. If the drafter reads the last ones, the two are one tensor."""

    last: Tensor
    aux: Tensor


class CapturedStep:
    def __init__(
        self,
        target: Target,
        drafting: Drafting,
        sampler: Sampler,
        hidden_states: HiddenStates,
        limits: Limits,
    ) -> None:
        self.target = target
        self.drafting = drafting
        self.sampler = sampler
        self.hidden_states = hidden_states
        self.limits = limits
        self.batch = drafting.batch
        self.tree = drafting.tree
        self.verdict = drafting.verdict
        room = self.batch.max_num_reqs, limits.token_sizes[-1], self.batch.device
        self.rows = Rows.make(*room)
        self.logits_rows = LogitsRows.make(*room)
        self.chunk = chunk_rows(self.batch.vocab_size)
        self.graphs = Graphs()

    # The stages, in order. Grammars have their say before `arrange` and before `sample`.

    def propose(self, inputs: StepInputs, forced: bool) -> None:
        """Start drafting. `forced` says that `arrange` will be given text."""
        self.drafting.start(inputs, self.limits, self.graphs, forced)

    def arrange(
        self, inputs: StepInputs, forced: Mapping[int, Sequence[int]] | None
    ) -> np.ndarray | None:
        """Fill `tree`. Returns the drafts' forecast, on its way to the host."""
        return self.drafting.finish(inputs, self.limits, self.graphs, forced)

    def demand(self, inputs: StepInputs) -> Demand:
        drafts = inputs.budget > 0
        return Demand(
            num_tokens=int(inputs.num_fixed.sum()) + inputs.budget,
            max_query_len=max(int(inputs.num_fixed.max()), inputs.plan.width if drafts else 1),
            tree=inputs.plan.tree and drafts,
            mean_context=inputs.mean_context,
            lora=inputs.lora_slot is not None,
        )

    def shape(self, demand: Demand) -> Shape:
        shape = self.target.shape(*demand)
        assert shape is not None, "the scheduler sends larger steps to the fallback"
        return shape

    def lay_out_rows(self, shape: Shape) -> None:
        self.graphs.run(self.prepare, shape.num_tokens, shape.lora)

    def forward(self, shape: Shape) -> None:
        self.graphs.run(self.run_target, shape)

    def sample(
        self, inputs: StepInputs, shape: Shape, masks: HostMasks | None
    ) -> tuple[np.ndarray, Scores | None]:
        """`Verdict.packed` and any logprobs, both on their way to the host."""
        if masks is not None:
            self.sampler.upload(masks)
        size = pad(self.limits.token_sizes, len(inputs.idx_mapping) + inputs.budget)
        self.graphs.run(
            self.accept, size, self.sampler.sampling_mode(inputs.idx_mapping), shape.lora
        )
        packed = async_copy_to_np(self.verdict.packed[: len(inputs.idx_mapping)])
        logits_at = partial(self.logits_at, lora=shape.lora)
        return packed, score_output(self.sampler, self.verdict, inputs, logits_at, self.chunk)

    def commit(self, shape: Shape) -> None:
        self.graphs.run(self.advance, shape.num_tokens)

    # The bodies of the graphs.

    def prepare(self, num_tokens: int, lora: bool) -> None:
        lay_out(self.rows, self.logits_rows, self.tree, self.batch, num_tokens)
        self.target.prepare(self.rows, num_tokens, lora)

    def run_target(self, shape: Shape) -> None:
        last, aux = self.target.forward(self.rows, shape)
        self.hidden_states.last[: shape.num_tokens] = last
        if aux:
            torch.cat(aux, dim=-1, out=self.hidden_states.aux[: shape.num_tokens])

    def accept(self, size: int, sampling_mode: SamplingMode, lora: bool) -> None:
        # They start on 16 bytes, or Triton would compile each kernel a second time.
        chunks = even_chunks(size, self.chunk, multiple=4)
        parts = [self._sample_rows(chunk, sampling_mode, lora) for chunk in chunks]
        sampled = torch.cat(parts) if len(parts) > 1 else parts[0]
        cu_num_logits = self.logits_rows.cu_num_logits
        accept(self.verdict, sampled, cu_num_logits, self.tree, self.batch, self.sampler.masks)

    def _sample_rows(self, chunk: slice, sampling_mode: SamplingMode, lora: bool) -> Tensor:
        cu_num_logits, *columns = self.logits_rows
        indices, request, node = (each[chunk] for each in columns)
        hidden = self.hidden_states.last.index_select(0, indices)
        raw = self.target.compute_logits(hidden, request, lora)
        if successors := self.drafting.successors:
            successors.note(Verified(raw, request, node, cu_num_logits), chunk.start, self.tree)
        positions = self.rows.positions.index_select(0, indices)
        return self.sampler.sample(raw, request, node, positions, sampling_mode)

    def advance(self, num_tokens: int) -> None:
        """Bring every state and cache up to the accepted tokens, while the output travels."""
        num_reqs = min(num_tokens, self.batch.max_num_reqs)
        advance(self.batch, self.verdict, self.sampler.rules.penalties.output_bin_counts, num_reqs)
        self.target.commit(self.rows, self.verdict, num_reqs)
        self.drafting.learn(self.hidden_states.aux[:num_tokens], self.rows.query_start_loc)

    def logits_at(self, request: Tensor, node: Tensor, lora: bool) -> Tensor:
        indices = self.logits_rows.logits_indices[self.logits_rows.cu_num_logits[request] + node]
        hidden = self.hidden_states.last.index_select(0, indices)
        return self.target.compute_logits(hidden, request, lora)

    def calls(self, policy: Policy) -> Iterator[Call]:
        """Every graph, on an empty batch."""
        shapes = list(self.target.shapes())
        self.drafting.idle()
        sizes = dict.fromkeys((shape.num_tokens, shape.lora) for shape in shapes)
        yield from ((self.prepare, *key) for key in sizes)
        for size, lora in sizes:  # logits take the largest blocks, which the rest then reuse
            yield from (
                (self.accept, size, each, lora)
                for each in (SamplingMode.STEERED, SamplingMode.TEMPERATURE)
            )
        yield from ((self.run_target, shape) for shape in shapes)
        yield from self.drafting.calls(self.limits, policy.modes)
        yield from ((self.advance, size) for size in reversed(self.limits.token_sizes))
