"""What the scheduler tells the operator about each finished step."""

import shlex
from typing import TYPE_CHECKING

from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics, SchedulerStats

from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.messages import Order, Report
from vllm_dflash.model_executor.metrics import StepStats
from vllm_dflash.spec_decode.policy.plan import Limits, Outcome
from vllm_dflash.spec_decode.policy.shapes import pad
from vllm_dflash.spec_decode.policy.watch import AcceptanceWatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")

WATCHED, WATCH_PERIOD = 256, 4096  # of the steps that draft; watching one takes 20 to 50 us


class Reporter:
    def __init__(self, config: "VllmConfig", collect_stats: bool) -> None:
        self.config, self.collect_stats = config, collect_stats
        self.watch = AcceptanceWatch()
        self.drafted_steps = 0
        self.step_stats: StepStats | None = None  # until `send`

    def observe(self, order: Order, report: Report, outcome: Outcome, gain: float | None) -> None:
        plan, requests = order.plan, len(order.load.requests)
        self.drafted_steps += plan.depth > 0
        if self.drafted_steps % WATCH_PERIOD < WATCHED and self.watch.observe(outcome):
            self._warn_of_low_acceptance()
        if self.collect_stats and requests:
            flags = int(plan.tree), int(order.reason or 0), int(report.missed_graph)
            permille = int((gain or 0) * 1000)
            self.step_stats = StepStats(requests, plan.rows, plan.depth, *flags, permille)

    def send(self, stats: SchedulerStats) -> None:
        if self.step_stats is not None:
            self.step_stats.put(patches.spare_table(stats))
            self.step_stats = None

    def _warn_of_low_acceptance(self) -> None:
        target, spec = self.config.model_config.model, self.config.speculative_config
        assert spec is not None
        logger.warning(
            "Almost none of the drafter's tokens are accepted, so it gains nothing. Likely causes: "
            "it was trained for another model, fine-tune or chat template; a LoRA adapter changes "
            "the target; its weights are random (--load-format dummy); or the traffic is unlike "
            "its training data (language, context length, a high temperature). The output is not "
            "affected. To check the pair, run: %s",
            shlex.join(["vllm-dflash", "check", target, spec.model or target]),
        )


def graph_stat(order: Order, report: Report, limits: Limits, drafts: bool) -> CUDAGraphStat:
    """A captured step, for `--cudagraph-metrics`. `drafts` says that it had room for some."""
    plan, load = order.plan, order.load
    tokens = load.prefill + (plan.rows if drafts and plan.proposes else len(load.requests))
    padded = pad(limits.token_sizes, tokens)
    mode = CUDAGraphMode.NONE if report.missed_graph else CUDAGraphMode.FULL
    return CUDAGraphStat(tokens, padded, padded - tokens, str(mode))


class RequestMetrics(RequestSpecDecodeMetrics):
    """As `/metrics` does, this leaves out a step that had room for drafts but made none."""

    __slots__ = ()

    def observe(
        self,
        num_draft_tokens: int,
        num_accepted: int,
        num_verified_tokens: int,
        detailed: bool = False,
    ) -> None:
        if num_draft_tokens:
            super().observe(num_draft_tokens, num_accepted, num_verified_tokens, detailed)
