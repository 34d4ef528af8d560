"""The one decision maker: asks the policy for each step's plan, and tells it how that went."""

import shlex
import time
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_dflash.model_executor.features import decoding_obstacle, prompt_needs_vllm
from vllm_dflash.model_executor.messages import ORDER, Order, ReportedOutput, order_of
from vllm_dflash.model_executor.metrics import StepStats
from vllm_dflash.settings import settings_of
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.plan import Limits, Load, Outcome, Plan, Policy
from vllm_dflash.spec_decode.policy.shapes import reserved
from vllm_dflash.spec_decode.policy.watch import AcceptanceWatch
from vllm_dflash.spec_decode.shapes import lookahead_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")

WATCHED, WATCH_PERIOD = 256, 4096  # of the steps that draft; watching one takes 20 to 50 us


class Scheduler(scheduler.Scheduler):
    def __new__(cls, vllm_config: "VllmConfig", *args: Any, **kwargs: Any) -> "Scheduler":
        # vLLM settles `async_scheduling` only after the scheduler's class has to be named.
        is_async = vllm_config.scheduler_config.async_scheduling
        return super().__new__(AsyncScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = settings_of(self.vllm_config)
        assert settings is not None
        self.settings = settings
        # Both come from the runner, with its first output.
        self.limits: Limits | None = None
        self.speculation: Policy | None = None
        self.plan = Plan()
        self.decoding: list[Request] = []
        self.general: set[str] = set()  # requests that never take the captured step
        self.general_prompts: set[str] = set()  # those whose prompts do not
        self.finished_at: float | None = None
        self.watch = AcceptanceWatch()
        self.drafted_steps = 0
        self.step_stats: StepStats | None = None  # until `make_stats` sends them
        # With a table here, vLLM does not pad a one-token prompt with made-up drafts.
        self.dynamic_sd_lookup = [0] * (self.max_num_running_reqs + 1)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if obstacle := decoding_obstacle(request, self.vllm_config.model_config):
            self.general.add(request.request_id)
            logger.info_once("Steps with a request that sets %s verify uniform chains.", obstacle)
        if prompt_needs_vllm(request):
            self.general_prompts.add(request.request_id)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self.general -= self.finished_req_ids - self.requests.keys()
        self.general_prompts -= self.finished_req_ids - self.requests.keys()
        self.decoding = [request for request in self.running if not request.is_prefill_chunk]
        if self.speculation is not None:
            self.plan = self.speculation.plan(self._load(0, self._has_general(self.decoding)))
            self._reserve()
        return super().schedule(*args, **kwargs)

    def _has_general(self, requests: list[Request]) -> bool:
        return bool(self.general) and any(r.request_id in self.general for r in requests)

    def _load(self, prefill: int, uniform: bool) -> Load:
        ids = [request.request_id for request in self.decoding]
        context = sum([request.num_computed_tokens for request in self.decoding])
        return Load(ids, context, prefill, uniform)

    def _reserve(self) -> None:
        """Give each decoding request a placeholder for every draft that it may accept."""
        plan, limits = self.plan, self.limits
        assert limits is not None
        if limits.lagged:
            for request in self.decoding:
                request.spec_token_ids = request.spec_token_ids[: plan.width - 1]
            return
        placeholders = [-1] * reserved(plan, limits)
        for request in self.decoding:
            request.spec_token_ids = placeholders
        if self.general and not self.scheduler_config.async_scheduling:
            # The grammar's masks would be made before the step has drafted.
            for request in self.decoding:
                if request.use_structured_output:
                    request.spec_token_ids = []
        self.num_lookahead_tokens = lookahead_of(plan, limits.block, limits.reach)

    def _update_after_schedule(self, output: SchedulerOutput) -> None:
        depth = 0
        if self.speculation is not None and output.total_num_scheduled_tokens:
            depth = self._settle(output, self.speculation).depth
        if self.settings.delegated:
            self._order_drafts(output, depth)
        super()._update_after_schedule(output)
        if self.settings.delegated and output.skip_drafts:  # there may be none to verify next
            for request_id in output.num_scheduled_tokens:
                self.requests[request_id].spec_token_ids = []

    def _settle(self, output: SchedulerOutput, policy: Policy) -> Plan:
        limits, scheduled = self.limits, output.num_scheduled_tokens
        assert limits is not None
        new = {request.req_id for request in output.scheduled_new_reqs}
        self.decoding = [r for r in self.decoding if r.request_id in scheduled]
        prefill = output.total_num_scheduled_tokens
        prefill -= sum([scheduled[request.request_id] for request in self.decoding])
        largest = limits.token_sizes[-1] if limits.token_sizes else 0
        captured = len(self.decoding) + prefill <= largest and self.general.isdisjoint(scheduled)
        if captured and self.general_prompts:
            reading = self.general_prompts.intersection(scheduled)
            captured = not any(r in new or self.requests[r].is_prefill_chunk for r in reading)
        crowded = self.plan.tree and len(scheduled) > limits.tree_requests
        load = self._load(prefill, crowded or not captured)
        plan = policy.fit(self.plan, load)
        setattr(output, ORDER, Order(plan, load, captured and plan.rows + prefill <= largest))
        return plan

    def _order_drafts(self, output: SchedulerOutput, depth: int) -> None:
        """Tell vLLM's speculator how deep to draft for the next step."""
        if self.parallel_config.data_parallel_size > 1:
            # Experts span the ranks, so all draft in full unless all skip, which vLLM polls.
            output.skip_drafts |= depth == 0
            depth = self.num_spec_tokens
        output.num_spec_tokens_to_schedule = depth

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        if self.settings.delegated:  # our drafts never outlive their step
            super().update_draft_token_ids(draft_token_ids)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if isinstance(model_runner_output, ReportedOutput):
            self._observe(order_of(scheduler_output), model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if not self.running:
            self.finished_at = None
        return outputs

    def _observe(self, order: Order | None, output: ReportedOutput) -> None:
        before, self.finished_at = self.finished_at, time.perf_counter()
        if self.speculation is None and output.limits is not None:
            self.limits = output.limits
            self.speculation = make_policy(self.settings.options, output.limits)
        if order is None or self.speculation is None or (report := output.report) is None:
            return
        index = dict(zip(output.req_ids, range(len(output.req_ids)), strict=True))
        at = [index[request] for request in order.load.requests]
        sampled, verified = output.sampled_token_ids, output.num_verified_tokens_per_req
        outcome = Outcome(
            order.plan,
            order.load,
            accepted=[len(sampled[i]) - 1 for i in at],
            verified=[verified[i] for i in at] if verified else [0] * len(at),
            draft_ms=report.draft_ms,
            verify_ms=report.verify_ms,
            wall_ms=None if before is None else (self.finished_at - before) * 1e3,
            forecast=report.forecast,
        )
        self.speculation.observe(outcome)
        self.drafted_steps += order.plan.depth > 0
        if self.drafted_steps % WATCH_PERIOD < WATCHED and self.watch.observe(outcome):
            self._warn_of_low_acceptance()
        if self.collect_stats and at:
            plan, gain = order.plan, self.speculation.gain() or 0
            flags = int(plan.tree), int(not order.captured), int(report.missed_graph)
            self.step_stats = StepStats(len(at), plan.rows, plan.depth, *flags, int(gain * 1000))

    def _warn_of_low_acceptance(self) -> None:
        target, spec = self.vllm_config.model_config.model, self.vllm_config.speculative_config
        assert spec is not None
        logger.warning(
            "Almost none of the drafter's tokens are accepted, so it gains nothing. Likely causes: "
            "it was trained for another model, fine-tune or chat template; a LoRA adapter changes "
            "the target; its weights are random (--load-format dummy); or the traffic is unlike "
            "its training data (language, context length, a high temperature). The output is not "
            "affected. To check the pair, run: %s",
            shlex.join(["vllm-dflash", "check", target, spec.model or target]),
        )

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self.step_stats is not None:
            self.step_stats.put(stats)
            self.step_stats = None
        return stats

    def make_spec_decoding_stats(
        self,
        spec_decoding_stats: SpecDecodingStats | None,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_verified_tokens: int,
    ) -> SpecDecodingStats | None:
        """A tree has more drafts than vLLM has positions to count them under."""
        if not num_draft_tokens:  # room was reserved, but there was nothing to copy
            return spec_decoding_stats
        drafted = min(num_draft_tokens, self.num_spec_tokens)
        verified = min(num_verified_tokens, self.num_spec_tokens)
        stats = super().make_spec_decoding_stats(
            spec_decoding_stats, drafted, num_accepted_tokens, verified
        )
        if stats is not None:
            stats.num_draft_tokens += num_draft_tokens - drafted
            stats.num_verified_tokens += num_verified_tokens - verified
        return stats


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
