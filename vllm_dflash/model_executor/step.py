"""The captured step: one upload, four graphs and one download."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np

from vllm_dflash.model_executor import sampling
from vllm_dflash.model_executor.attention.recurrence import recurrence_type
from vllm_dflash.model_executor.attention.target import TargetAttention, target_groups
from vllm_dflash.model_executor.drafting import Drafting
from vllm_dflash.model_executor.forward import Forward
from vllm_dflash.model_executor.general import GeneralStep
from vllm_dflash.model_executor.graphs import Call
from vllm_dflash.model_executor.messages import Order
from vllm_dflash.model_executor.output import Measures, PendingOutput, Span, mark, unpack_output
from vllm_dflash.spec_decode.batch import Header
from vllm_dflash.spec_decode.buffers import Rows, Verdict
from vllm_dflash.spec_decode.kernels.accept import accept
from vllm_dflash.spec_decode.kernels.layout import Picks, lay_out, share_budget
from vllm_dflash.spec_decode.policy.plan import Mode, Policy
from vllm_dflash.spec_decode.policy.shapes import pad

if TYPE_CHECKING:
    from vllm_dflash.model_executor.runner import Runner

LOGITS_CHUNK = 512  # rows at a time: bounds the graphs' memory, and is enough to fill the card


class CapturedStep:
    def __init__(self, runner: "Runner", drafting: Drafting, general: GeneralStep) -> None:
        self.runner, self.drafting, self.general = runner, drafting, general
        self.limits, self.graphs = general.limits, general.graphs
        self.batch, self.verdict = drafting.batch, drafting.verdict
        self.rows = Rows(runner.input_buffers)
        self.picks = Picks(self.batch.max_requests, self.limits.token_sizes[-1], runner.device)
        self.attention = TargetAttention(runner, self.batch, self.rows, self.limits.tree_requests)
        kind = next(filter(None, map(recurrence_type, target_groups(runner))), None)
        self.recurrence = kind(runner, self.batch, self.rows, self.verdict) if kind else None
        self.forward = Forward(
            runner, self.limits, self.attention, self.recurrence, general.features
        )
        general.draft_phase = self.prepare

    def run(self, scheduled: SchedulerOutput, order: Order) -> PendingOutput:
        plan, graphs, decoding = order.plan, self.graphs, len(order.load.requests)
        req_ids, rows, fixed, reach = self.describe(scheduled, order)
        drafts = int(np.count_nonzero(reach))
        budget = plan.rows - decoding if drafts else 0
        longest = max(int(fixed.max()), plan.width if drafts else 1)
        states, misses = self.runner.req_states, graphs.misses
        context = int(states.num_computed_tokens_np[rows].sum()) / len(rows)
        tokens = int(fixed.sum()) + budget
        shape = self.forward.shape(tokens, longest, plan.tree and drafts > 0, context)
        assert shape is not None
        emits = states.num_computed_prefill_tokens[rows] + fixed >= states.prefill_len.np[rows]
        header = Header(tokens=shape.tokens, budget=budget, max_len=self.runner.max_model_len)
        filtered = sampling.filters(self.drafting.sampling, rows)

        started = mark()
        self.drafting.upload(plan, header, rows, fixed=fixed, reach=reach, emits=emits)
        if self.recurrence is not None:
            self.recurrence.before(rows, fixed)
        key = self.drafting.key(self.limits, plan, decoding) if drafts else (0, Mode(0))
        graphs.run(self.prepare, *key)
        drafted = mark()
        if self.runner.uses_inputs_embeds:
            graphs.run(self.forward.embed, shape.tokens)
        graphs.run(self.forward.run, shape)
        graphs.run(self.accept, pad(self.limits.token_sizes, len(rows) + budget), filtered)
        packed = async_copy_to_np(self.verdict.packed[: len(rows)])
        forecast = self.drafting.forecast(drafts) if drafts else None
        scores = self.logprobs(rows, reach)
        spans = Span(started, drafted), Span(drafted, mark())
        graphs.run(self.commit, shape.tokens)
        measures = Measures(*spans, graphs.misses > misses, forecast)

        def finish() -> ModelRunnerOutput:
            output = unpack_output(req_ids, packed, measures.read())
            output.logprobs = scores and scores.tolists()
            if plan.tree:  # its unverified nodes are alternatives, not drafts that were cut
                output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req
            return output

        return PendingOutput(finish)

    def describe(
        self, scheduled: SchedulerOutput, order: Order
    ) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
        """The batch's requests in order, their state rows, fixed tokens and deepest drafts."""
        drafts, counts = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
        req_ids = [*drafts, *(req_id for req_id in counts if req_id not in drafts)]
        index = self.runner.req_states.req_id_to_index
        rows = np.array([index[req_id] for req_id in req_ids])
        reach = np.zeros(len(req_ids), dtype=np.int32)
        reach[: len(drafts)] = [len(placeholders) for placeholders in drafts.values()]
        fixed = np.array([counts[req_id] for req_id in req_ids]) - reach
        plan = order.plan
        return req_ids, rows, fixed, np.minimum(reach, plan.width - 1) * plan.proposes

    def prepare(self, requests: int, mode: Mode) -> None:
        """Draft for the first `requests`, share the budget and lay out the target's rows."""
        tree, limits = self.drafting.tree, self.limits
        if requests:
            self.drafting.draft(requests, mode)
            share_budget(
                tree, self.batch, requests, limits.tree_nodes if mode.tree else limits.reach
            )
        lay_out(self.rows, self.picks, tree, self.batch)
        self.attention.locate(limits.token_sizes[-1], requests or self.batch.max_requests)

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        runner = self.runner
        logits = runner.model_state.compute_sample_logits(self.forward.hidden.index_select(0, rows))
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, float("-inf"))
        return logits

    def accept(self, picks: int, filtered: bool) -> None:
        fp64, sampled = self.runner.model_config.use_fp64_gumbel, []
        parts = -(-picks // LOGITS_CHUNK)
        chunks = (each[:picks].chunk(parts) for each in (self.picks.row, self.picks.request))
        for rows, request in zip(*chunks, strict=True):
            positions = self.rows.positions.index_select(0, rows)
            sampled.append(
                sampling.sample(self.logits(rows), request, positions, self.batch, filtered, fp64)
            )
        tokens = torch.cat(sampled) if parts > 1 else sampled[0]
        states = self.runner.req_states
        accept(self.verdict, tokens, self.picks.start, self.drafting.tree, self.batch, states)

    def logprobs(self, rows: np.ndarray, reach: np.ndarray) -> LogprobsTensors | None:
        """Outside the graphs, for the requests that ask: the accepted rows' logits once more."""
        wanted = self.drafting.sampling.num_logprobs[rows]
        if (most := int(wanted.max())) < 0:
            return None
        counts = np.where(wanted >= 0, reach + 1, 0)
        starts = np.cumsum(counts) - counts
        request = np.repeat(np.arange(len(rows)), counts)
        at = np.stack([request, np.arange(len(request)) - starts[request]])
        request_at, depth = async_tensor_h2d(at, device=self.batch.device)
        # Past the accepted path these repeat its last row, which the scheduler never reads.
        last = (self.verdict.num_sampled[request_at] - 1).clamp_min(0)
        depth = torch.minimum(depth, last)
        pick = self.picks.start[request_at] + self.verdict.path[request_at, depth]
        tokens = self.verdict.packed[request_at, Verdict.TALLIES + depth]
        mode = self.runner.model_config.logprobs_mode
        logits = map(self.logits, self.picks.row[pick.long()].split(LOGITS_CHUNK))
        chunks = zip(logits, tokens.split(LOGITS_CHUNK), strict=True)
        return sampling.logprobs(chunks, most, starts.tolist(), mode)

    def commit(self, tokens: int) -> None:
        """Bring every cache up to the accepted tokens. The output is on its way by now."""
        requests = min(tokens, self.batch.max_requests)
        self.attention.commit(self.verdict, requests)
        if self.recurrence is not None:
            self.recurrence.commit(requests)
        self.general.learn(tokens)

    def calls(self, policy: Policy) -> Iterator[Call]:
        """Every graph, on an empty batch."""
        sizes = self.limits.token_sizes[::-1]
        sampling.reserve_filter_workspace(self.batch.vocab_size, self.batch.device)
        self.drafting.idle(sizes[0])
        yield self.prepare, 0, Mode(0)
        yield from ((self.forward.run, shape) for shape in self.forward.shapes())
        yield from ((self.accept, size, filtered) for size in sizes for filtered in (True, False))
        yield from ((self.prepare, *key) for key in self.drafting.keys(self.limits, policy))
        yield from ((self.commit, size) for size in sizes)
        yield from ((self.general.learn, size) for size in sizes)
        if self.runner.uses_inputs_embeds:
            yield from ((self.forward.embed, size) for size in sizes)
