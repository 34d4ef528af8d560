"""The one decision maker: asks the policy for each step's plan, and tells it how that went."""

from collections.abc import Container
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics, SchedulerStats
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.messages import ORDER, Order, Reason, ReportedOutput
from vllm_dflash.model_executor.scheduler import streams
from vllm_dflash.model_executor.scheduler.grammars.fallback import ready_to_roll_back
from vllm_dflash.model_executor.scheduler.grammars.jobs import mask_threads
from vllm_dflash.model_executor.scheduler.grammars.masks import Grammars
from vllm_dflash.model_executor.scheduler.lookahead import LookaheadManager
from vllm_dflash.model_executor.scheduler.reporting import (
    Finished,
    Reporter,
    RequestMetrics,
    graph_stat,
    outcome_of,
)
from vllm_dflash.model_executor.scheduler.routing import Router
from vllm_dflash.model_executor.scheduler.scopes import Scopes
from vllm_dflash.model_executor.scheduler.timing import Clock
from vllm_dflash.settings import settings_of
from vllm_dflash.spec_decode.nodes import lookahead_of
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.gain import TimedPolicy
from vllm_dflash.spec_decode.policy.plan import Limits, Load, Plan, Policy
from vllm_dflash.spec_decode.policy.shapes import reserved, within_max_rows

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")

HELD_SHARE = 0.5  # of the decoding requests: with this many grammars, forced text is drafted


class Scheduler(scheduler.Scheduler):
    executor: Any  # see `patches.lend_executor`
    # From the first step on.
    limits: Limits
    speculation: Policy
    last_depth: int  # of the last step that decoded

    def __new__(cls, vllm_config: "VllmConfig", *args: Any, **kwargs: Any) -> "Scheduler":
        # vLLM settles `async_scheduling` only after the scheduler's class has to be named.
        is_async = vllm_config.scheduler_config.async_scheduling
        return super().__new__(AsyncScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = settings_of(self.vllm_config)
        assert settings is not None
        self.settings = settings
        self.started = False
        self.plan = Plan()
        self.speculates = True  # see `switch`
        self.squeezed = False  # the cache has no room for the policy's plan
        self.decoding: list[Request] = []
        self.router = Router()
        self.clock = Clock(self.parallel_config)
        self.grammars = Grammars(
            self.structured_output_manager, self.vllm_config, timed=not self.clock.replicated
        )
        self.mask_threads = self.clock.agreed(mask_threads())
        self.reporter = Reporter(self.vllm_config, settings, self.collect_stats)
        self.scopes = Scopes(settings.options.share)
        self.has_recurrent_streams = False
        self.had_drafts: Container[str] = ()  # in the step whose output is being read
        self.cache = LookaheadManager.install(self.kv_cache_manager)
        if not settings.delegated:
            self.num_lookahead_tokens = 0  # `cache` adds what each plan needs
        patches.never_pad_prompts(self)
        patches.lend_executor(Scheduler)
        patches.add_switch()

    def switch(self, enabled: bool | None) -> bool:
        """While it is off every step is plain, and the policy keeps what it had learned."""
        if enabled is not None and enabled != self.speculates:
            self.speculates = enabled
            logger.info("Speculation is switched %s.", "on" if enabled else "off")
        return self.speculates

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        self.has_recurrent_streams |= request.resumable and self.has_mamba_layers
        if type(request.spec_decode_metrics) is RequestSpecDecodeMetrics:
            patches.change_class(request.spec_decode_metrics, RequestMetrics)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if not self.started:
            self._start()
        self.decoding = [request for request in self.running if not request.is_prefill_chunk]
        if self.speculates:
            self.plan = self.speculation.plan(self._load(0, uniform=False))
        else:
            self.plan = Plan(window=self.plan.window, backend=self.limits.portable)
        self._reserve()
        if self.has_recurrent_streams:
            streams.keep_within_max_tokens(self.decoding, self.vllm_config.max_concurrent_batches)
        return super().schedule(*args, **kwargs)

    def _start(self) -> None:
        """Not in `__init__`, which has no executor yet."""
        self.limits = self.executor.collective_rpc("speculation_limits")[0]
        self.last_depth = self.limits.depth
        self.speculation = make_policy(self.settings.options, self.limits)
        if meter := self.reporter.meter:
            self.speculation = TimedPolicy(self.speculation, meter)
        self.started = True

    def _load(self, prefill: int, uniform: bool) -> Load:
        ids = [request.request_id for request in self.decoding]
        context = sum([request.num_computed_tokens for request in self.decoding])
        uniform = uniform or not self.router.on_fallback.isdisjoint(ids)
        if grammars := len(self.router.with_grammar.intersection(ids)):
            return Load(ids, context, prefill, uniform, grammars, self.mask_threads)
        return Load(ids, context, prefill, uniform)

    def _reserve(self) -> None:
        """Give each decoding request a placeholder for every draft that it may accept."""
        plan = self.plan
        limits = self.limits
        if limits.stock_drafts:
            for request in self.decoding:
                request.spec_token_ids = request.spec_token_ids[: plan.width - 1]
            return
        drafts = reserved(plan, limits)
        lookahead = self.num_lookahead_tokens  # for vLLM's own speculator
        if not limits.delegated:
            lookahead = lookahead_of(plan, limits.block, limits.max_draft_len)
        fits = self.decoding and self.cache.could_fit(1 + drafts + lookahead, self.running)
        self.squeezed = not fits
        placeholders = [-1] * drafts if fits else []
        for request in self.decoding:
            request.spec_token_ids = placeholders
        self.cache.num_lookahead_tokens = lookahead if fits else 0

    def _update_after_schedule(self, output: SchedulerOutput) -> None:
        self.router.update(output, self.requests)
        if self.settings.copy:
            self.scopes.mark(output, self.requests)
        order = None
        if output.total_num_scheduled_tokens:
            order = self._settle(output)
            ORDER.set(output, order)
        if self.limits.delegated:
            self._order_drafts(output, order.plan.depth if order else 0)
        super()._update_after_schedule(output)
        if self.limits.stock_drafts:
            if output.skip_drafts:  # there may be none to verify next
                for request_id in output.num_scheduled_tokens:
                    self.requests[request_id].spec_token_ids = []
        elif order:
            # This makes vLLM fetch chains for the grammars. The captured step sends trees itself.
            drafted = not self.router.with_grammar.isdisjoint(output.scheduled_spec_decode_tokens)
            output.has_structured_output_spec_decode = drafted and not order.captured

    def _settle(self, output: SchedulerOutput) -> Order:
        limits = self.limits
        scheduled = output.num_scheduled_tokens
        self.decoding = [r for r in self.decoding if r.request_id in scheduled]
        prefill = output.total_num_scheduled_tokens
        prefill -= sum([scheduled[request.request_id] for request in self.decoding])
        reason = self.router.reason(output, self.requests, self.decoding, prefill, limits)
        crowded = self.plan.tree and len(scheduled) > limits.tree_requests
        load = self._load(prefill, crowded or reason is not None)
        if self.speculates and not self.squeezed:
            plan = within_max_rows(self.speculation.fit(self.plan, load), limits, load)
        else:
            plan = Plan(rows=len(self.decoding), window=self.plan.window, backend=self.plan.backend)
        if self.decoding:
            self.last_depth = plan.depth
        elif limits.delegated and self.speculates:
            # vLLM's speculator drafts a step ahead, here for the first step that decodes.
            plan = replace(plan, depth=self.last_depth)
        if reason is None and plan.backend:
            reason = Reason.FASTER_BACKEND
            load = replace(load, uniform=True)
        if reason is None and plan.rows + prefill > limits.token_sizes[-1]:
            reason = Reason.TOO_MANY_TOKENS
        order = Order(plan, load, reason is None, reason=reason)
        # Waiting for forced text idles the device, which a few requests' gain would not repay.
        held = order.sends_trees and load.grammars >= HELD_SHARE * len(load.requests)
        return replace(order, held=True) if held else order

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        """vLLM calls this once the grammars have read the output of the step before."""
        output = scheduler_output
        if not output.has_structured_output_requests:
            return None
        requests = [
            request
            for req_id in output.num_scheduled_tokens
            if (request := self.requests.get(req_id))
            and request.use_structured_output
            and not request.is_prefill_chunk
        ]
        for request in requests:
            self.grammars.track(request)
        order = ORDER.of(output)
        if not order.captured:
            synchronous = not self.scheduler_config.async_scheduling
            if output.has_structured_output_spec_decode and synchronous:
                self.update_draft_token_ids_in_output(self.executor.take_draft_token_ids(), output)
            drafted = output.scheduled_spec_decode_tokens
            with ready_to_roll_back(each for each in requests if each.request_id in drafted):
                return super().get_grammar_bitmask(output)
        if not order.sends_trees:
            return self.grammars.masks(requests, {}, 1)
        text = self.grammars.forced_text
        forced = {each.request_id: text(each) if order.held else [] for each in requests}
        trees = self.executor.collective_rpc("trees_for_grammars", args=(forced,))[0]
        # Few threads make a request's masks, so it must not get far more than were priced.
        most = max(2 * order.plan.rows // len(order.load.requests), self.num_spec_tokens + 1)
        return self.grammars.masks(requests, trees, most)

    def _order_drafts(self, output: SchedulerOutput, depth: int) -> None:
        """Tell vLLM's speculator how deep to draft for the next step."""
        if self.parallel_config.data_parallel_size > 1:
            # Experts span the ranks, so all draft in full unless all skip, which vLLM polls.
            output.skip_drafts |= depth == 0
            depth = self.num_spec_tokens
        output.num_spec_tokens_to_schedule = depth

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        if self.limits.stock_drafts:  # our drafts never outlive their step
            super().update_draft_token_ids(draft_token_ids)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self.had_drafts = scheduler_output.scheduled_spec_decode_tokens
        if isinstance(model_runner_output, ReportedOutput):
            self._observe(scheduler_output, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if not self.running:
            self.clock.idle()
        return outputs

    def _observe(self, scheduled: SchedulerOutput, output: ReportedOutput) -> None:
        order = ORDER.get(scheduled)
        if order is None or output.report is None:
            return
        report, wall_ms = self.clock.step_finished(output.report)
        outcome = outcome_of(order, output, report, wall_ms)
        if self.speculates:
            self.speculation.observe(outcome)
        self.reporter.observe(Finished(order, report, outcome, output))
        if self.observability_config.cudagraph_metrics and order.captured:
            output.cudagraph_stats = graph_stat(order, report, self.limits, bool(self.had_drafts))

    def _handle_stopped_request(self, request: Request) -> bool:
        finished = super()._handle_stopped_request(request)
        if not finished and self.has_recurrent_streams and request.num_computed_tokens:
            overshot = request.num_in_flight_tokens or request.request_id in self.had_drafts
            if overshot:
                streams.drop_state(self, request)
        return finished

    def shutdown(self) -> None:
        self.grammars.shutdown()
        super().shutdown()

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            self.reporter.send(stats, self.finished_req_ids, self.speculates)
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
