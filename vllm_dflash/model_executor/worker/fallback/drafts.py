"""Our drafting around vLLM's own step, which verifies uniform chains with any feature."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_dflash.model_executor.messages import Order
from vllm_dflash.model_executor.sizes import token_sizes
from vllm_dflash.model_executor.worker.fallback.sampler import MatchingSampler
from vllm_dflash.spec_decode.kernels.verify.chains import export_chains
from vllm_dflash.spec_decode.policy.plan import Limits, Plan
from vllm_dflash.spec_decode.policy.shapes import as_verified, pad
from vllm_dflash.spec_decode.step.drafting import Drafting
from vllm_dflash.spec_decode.step.graphs import Call, Graphs
from vllm_dflash.spec_decode.step.interfaces import StepInputs


class ChainDrafts:
    def __init__(
        self,
        runner: GPUModelRunner,
        drafting: Drafting,
        limits: Limits,
        graphs: Graphs,
        aux_hidden_states: Tensor,
    ) -> None:
        """`graphs` are the captured step's if there is one, so that none is captured twice."""
        self.runner = runner
        self.drafting = drafting
        self.limits = limits
        self.graphs = graphs
        self.aux_hidden_states = aux_hidden_states
        self.sizes = token_sizes(runner.vllm_config)
        self.chains = runner.req_states.draft_tokens

    def draft(self, state: BatchReqState, order: Order | None) -> np.ndarray | None:
        """Before vLLM lays out the rows: put the drafts where it looks. Returns their forecast."""
        plan, num_decoding = (order.plan, len(order.load.requests)) if order else (Plan(), 0)
        if order is None:  # vLLM's warm-up verifies drafts that were never made, which can be -1
            self.chains.clamp_min_(0)
        else:
            plan = as_verified(plan, self.limits)
        drafts = state.num_draft_tokens_np
        if drafts is None:
            drafts = np.zeros_like(state.num_scheduled_tokens)
        inputs = StepInputs(
            plan,
            num_decoding,
            self.runner.max_model_len,
            state.idx_mapping_np,
            num_fixed=state.num_scheduled_tokens - drafts,
            max_draft_len=drafts * plan.proposes,
        )
        self.drafting.start(inputs, self.limits, self.graphs)
        forecast = self.drafting.finish(inputs, self.limits, self.graphs)
        if inputs.num_drafting:
            self.graphs.run(self.export, pad(self.limits.request_sizes, len(drafts)))
        return forecast

    def export(self, num_reqs: int) -> None:
        export_chains(self.chains, self.drafting.tree, self.drafting.batch, num_reqs)

    def show_drafts(self, batch: InputBatch, grammars: bool) -> None:
        """Let the scheduler make a grammar's masks for the drafts, if it has to."""
        sampler = self.runner.rejection_sampler
        assert isinstance(sampler, MatchingSampler)
        sampler.shown = None
        if not grammars:
            return
        # A short copy is padded with a real token. A grammar would complain of it, so it sees
        # none, and then makes no mask for the next row: the padding must not be accepted.
        offered = self.drafting.tree.num_offered
        idx_mapping = batch.idx_mapping
        own = offered[: len(idx_mapping)]
        sampler.shown = torch.zeros_like(offered).index_copy_(0, idx_mapping, own)
        drafts = self.chains[idx_mapping]
        padding = torch.arange(drafts.shape[1], device=drafts.device) >= own[:, None]
        self.runner.draft_tokens_handler.set_draft_tokens(batch, drafts.masked_fill_(padding, -1))

    def commit(self, parts: list[Tensor], num_tokens: int, num_sampled: Tensor) -> None:
        """After vLLM has committed the step. `parts` are the hidden states for the drafter."""
        self.drafting.verdict.num_sampled[: len(num_sampled)] = num_sampled
        states = [part[:num_tokens] for part in parts]
        if num_tokens > self.sizes[-1]:
            self.drafting.learn(torch.cat(states, -1), self.runner.input_buffers.query_start_loc)
            return
        reads_states = self.limits.depth and not self.limits.delegated
        if reads_states and parts[0].data_ptr() != self.aux_hidden_states.data_ptr():
            torch.cat(states, -1, out=self.aux_hidden_states[:num_tokens])
        self.graphs.run(self.learn, pad(self.sizes, num_tokens))

    def learn(self, num_tokens: int) -> None:
        query_start_loc = self.runner.input_buffers.query_start_loc
        self.drafting.learn(self.aux_hidden_states[:num_tokens], query_start_loc)

    def calls(self) -> Iterator[Call]:
        yield from ((self.export, size) for size in reversed(self.limits.request_sizes))
        yield from ((self.learn, size) for size in reversed(self.sizes))
