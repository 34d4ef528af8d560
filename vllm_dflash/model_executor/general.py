"""Our drafting around vLLM's general step, which verifies uniform chains with any feature."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState

from vllm_dflash.model_executor.drafting import Drafting
from vllm_dflash.model_executor.graphs import Call, Graphs
from vllm_dflash.model_executor.messages import Order
from vllm_dflash.model_executor.sampling import MatchingSampler
from vllm_dflash.model_executor.sizes import token_sizes
from vllm_dflash.spec_decode.batch import Header
from vllm_dflash.spec_decode.policy.plan import Limits, Mode, Plan, Policy
from vllm_dflash.spec_decode.policy.shapes import pad

if TYPE_CHECKING:
    from vllm_dflash.model_executor.runner import Runner


def trimmed(scheduled: SchedulerOutput, width: int) -> SchedulerOutput:
    """A copy with no more drafts than the width takes. The scheduler sees the rest rejected."""
    drafts = scheduled.scheduled_spec_decode_tokens
    if all(len(tokens) < width for tokens in drafts.values()):
        return scheduled
    counts = dict(scheduled.num_scheduled_tokens)
    for req_id, tokens in drafts.items():
        counts[req_id] -= len(tokens[width - 1 :])
    return replace(
        scheduled,
        num_scheduled_tokens=counts,
        total_num_scheduled_tokens=sum(counts.values()),
        scheduled_spec_decode_tokens={r: t[: width - 1] for r, t in drafts.items() if width > 1},
    )


class GeneralStep:
    def __init__(
        self, runner: "Runner", drafting: Drafting, limits: Limits, graphs: Graphs, width: int
    ) -> None:
        """`width` is that of the features that the drafter reads."""
        self.runner, self.drafting, self.limits, self.graphs = runner, drafting, limits, graphs
        self.sizes = token_sizes(runner.vllm_config)
        self.features = torch.zeros(self.sizes[-1], width, dtype=runner.dtype, device=runner.device)
        self.draft_phase: Callable[[int, Mode], None] = drafting.draft  # or one that includes it

    def draft(self, state: BatchReqState, order: Order | None) -> np.ndarray | None:
        """Before vLLM lays out the rows: put the drafts where it looks. Returns their forecast."""
        plan = order.plan if order else Plan()
        drafts = state.num_draft_tokens_np
        if drafts is None:
            drafts = np.zeros_like(state.num_scheduled_tokens)
        reach = drafts * plan.proposes
        header = Header(max_len=self.runner.max_model_len)
        fixed = state.num_scheduled_tokens - drafts
        self.drafting.upload(plan, header, state.idx_mapping_np, fixed=fixed, reach=reach)
        if order is None or not reach.any():
            return None
        key = self.drafting.key(self.limits, plan, len(order.load.requests))
        self.graphs.run(self.draft_phase, *key)
        return self.drafting.forecast(int(np.count_nonzero(reach)))

    def show_drafts(self, batch: InputBatch, grammars: bool) -> None:
        """Let the scheduler make a grammar's masks for the drafts, if it has to."""
        sampler = self.runner.rejection_sampler
        assert isinstance(sampler, MatchingSampler)
        sampler.shown = None
        if not grammars:
            return
        # A short copy is padded with a real token. A grammar would complain of it, so it sees
        # none, and then makes no mask for the next row: the padding must not be accepted.
        offered, rows = self.drafting.tree.offered, batch.idx_mapping
        sampler.shown = torch.zeros_like(offered).index_copy_(0, rows, offered[: len(rows)])
        drafts = self.drafting.chains[rows]
        padding = torch.arange(drafts.shape[1], device=rows.device) >= offered[: len(rows), None]
        self.runner.draft_tokens_handler.set_draft_tokens(batch, drafts.masked_fill_(padding, -1))

    def commit(self, parts: list[Tensor], tokens: int, num_sampled: Tensor) -> None:
        """After vLLM has committed the step. `parts` are the target's features."""
        self.drafting.verdict.num_sampled[: len(num_sampled)] = num_sampled
        if tokens > self.sizes[-1]:
            features = torch.cat([part[:tokens] for part in parts], dim=-1)
            self.drafting.learn(features, self.runner.input_buffers.query_start_loc)
            return
        if self.drafting.proposer and parts[0].data_ptr() != self.features.data_ptr():
            torch.cat([part[:tokens] for part in parts], dim=-1, out=self.features[:tokens])
        self.graphs.run(self.learn, pad(self.sizes, tokens))

    def learn(self, tokens: int) -> None:
        self.drafting.learn(self.features[:tokens], self.runner.input_buffers.query_start_loc)

    def calls(self, policy: Policy) -> Iterator[Call]:
        self.drafting.idle()
        yield from ((self.draft_phase, *key) for key in self.drafting.keys(self.limits, policy))
        yield from ((self.learn, size) for size in reversed(self.sizes))
