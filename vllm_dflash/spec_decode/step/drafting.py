"""Drafting: a plan in, a sorted tree for each request out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_dflash.compat import async_copy_to_np, take_from_first_rank
from vllm_dflash.spec_decode.batch import NO_WINDOW, BatchWriter, Header
from vllm_dflash.spec_decode.buffers import Pool, Tree, Verdict
from vllm_dflash.spec_decode.kernels.drafting.arrange import arrange
from vllm_dflash.spec_decode.kernels.drafting.calibration import Calibration
from vllm_dflash.spec_decode.kernels.drafting.copy_match import make_matches
from vllm_dflash.spec_decode.kernels.drafting.expand import Guide
from vllm_dflash.spec_decode.kernels.drafting.hints import Hints
from vllm_dflash.spec_decode.kernels.verify.layout import share_budget
from vllm_dflash.spec_decode.nodes import NODES, Span, beam_of
from vllm_dflash.spec_decode.policy.plan import Limits, Mode
from vllm_dflash.spec_decode.policy.shapes import pad
from vllm_dflash.spec_decode.proposers.base import DraftSource
from vllm_dflash.spec_decode.proposers.successors import Successors
from vllm_dflash.spec_decode.proposers.text import CopiedText, ForcedText
from vllm_dflash.spec_decode.step.graphs import Call, Graphs
from vllm_dflash.spec_decode.step.interfaces import SamplingSettings, StepInputs

FORECAST_REQUESTS = 64  # a sample is enough for the policy
CHEAP_ROWS = 128  # up to which a drafter's pass costs little more than reading its weights


class DraftingConfig(NamedTuple):
    max_draft_len: int
    block: bool  # the drafter proposes all its depths in one pass
    copy: bool
    follow_noise: bool  # drafts for sampled requests take the target's noise
    whole_trees: bool  # never narrow a tree for a large batch


class Drafting:
    """Serves the captured step, and any other that can verify its trees or chains."""

    def __init__(
        self,
        config: DraftingConfig,
        writer: BatchWriter,
        settings: SamplingSettings,
        drafter: DraftSource | None,
        successors: Successors | None,
    ) -> None:
        """A plan's depth is for the `drafter` or, with none, for the `successors`."""
        self.config = config
        self.writer = writer
        self.settings = settings
        self.successors = successors
        self.batch = batch = writer.batch
        self.forced = ForcedText(batch, config.max_draft_len)
        self.copied = CopiedText(batch) if config.copy else None
        self.sources: list[DraftSource] = [
            each for each in (drafter, successors, self.copied) if each
        ]
        self.pool = Pool.make(batch.max_num_reqs, batch.device)
        self.tree = Tree.make(batch.max_num_reqs, batch.device)
        self.verdict = Verdict.make(batch.max_num_reqs, config.max_draft_len, batch.device)
        self.calibration = Calibration(batch.device)
        hints = None
        if drafter and successors:
            matches = self.copied.matches if self.copied else make_matches(batch)
            hints = Hints(successors.table, matches)
        self.guide = Guide(self.calibration.fit.log_params, hints)

    def admit(self, req_idx: int, scope: bytes | None) -> None:
        """A request takes this slot. It may be drafted from the text of others with its scope."""
        for source in self.successors, self.copied:
            if source:
                source.admit(req_idx, scope)

    def start(
        self, inputs: StepInputs, limits: Limits, graphs: Graphs, forced: bool = False
    ) -> None:
        """Upload the batch, and run the sources that need nothing more from the host."""
        self._upload(inputs, forced)
        if inputs.num_drafting:
            graphs.run(
                self.propose, pad(limits.request_sizes, inputs.num_decoding), inputs.plan.mode
            )

    def finish(
        self,
        inputs: StepInputs,
        limits: Limits,
        graphs: Graphs,
        forced: Mapping[int, Sequence[int]] | None = None,
    ) -> np.ndarray | None:
        """Make the trees. Returns the forecast, on its way to the host."""
        if not (num_drafting := inputs.num_drafting):
            return None
        if forced is not None:
            self.forced.upload(forced)
        graphs.run(self.arrange, pad(limits.request_sizes, inputs.num_decoding), inputs.plan.mode)
        return async_copy_to_np(self.tree.forecast[: min(num_drafting, FORECAST_REQUESTS)])

    def propose(self, num_reqs: int, mode: Mode) -> None:
        self.calibration.refresh()
        if self.copied:
            self.copied.find(num_reqs)
        for source in self.sources:
            source.draft(self.pool, self._span(num_reqs, mode), self.guide)

    def arrange(self, num_reqs: int, mode: Mode) -> None:
        span = self._span(num_reqs, mode)
        self.forced.draft(self.pool, span, self.guide)
        arrange(self.tree, self.pool, self.batch, self.calibration.costs, span)
        share_budget(
            self.tree, self.batch, num_reqs, NODES - 1 if mode.tree else span.max_draft_len
        )
        # Ranks differ by rounding and by the order of racing writes, but must feed the same rows.
        take_from_first_rank(part[:num_reqs] for part in self.tree)

    def learn(self, aux_hidden_states: Tensor, query_start_loc: Tensor) -> None:
        """After a step is committed, with the target's hidden states for its rows."""
        num_reqs = min(len(aux_hidden_states), self.batch.max_num_reqs)
        self.calibration.count(self.batch, self.pool, self.tree, self.verdict, num_reqs)
        for source in self.sources:
            source.learn(aux_hidden_states, query_start_loc, self.verdict)

    def weights_changed(self) -> None:
        """The target's or the drafter's: what was learned from the old ones no longer holds."""
        self.calibration.reset()
        for source in self.sources:
            source.weights_changed()

    def calls(self, limits: Limits, modes_at: Callable[[int], Sequence[Mode]]) -> Iterator[Call]:
        """Every graph that a plan can ask for, largest first."""
        for num_reqs in reversed(limits.request_sizes):
            if limits.delegated:  # see `as_verified`
                modes = {Mode(limits.depth)}
            else:
                modes = {*modes_at(num_reqs), *([Mode(0)] if self.config.copy else [])}
            for mode in sorted(modes, reverse=True):
                if not mode.tree or num_reqs <= limits.tree_requests:
                    yield from ((part, num_reqs, mode) for part in (self.propose, self.arrange))

    def idle(self) -> None:
        """An empty batch: every kernel runs, and writes to no request's state or cache."""
        self.writer.upload(Header())

    def _span(self, num_reqs: int, mode: Mode) -> Span:
        config = self.config
        beam = beam_of(mode, config.block, config.max_draft_len)
        if not (config.block or config.whole_trees):  # a large batch verifies few nodes each
            beam = min(beam, max(CHEAP_ROWS // num_reqs, 1))
        return Span(num_reqs, mode.depth, beam, config.max_draft_len)

    def _upload(self, inputs: StepInputs, forced: bool) -> None:
        plan = inputs.plan
        settings = self.settings
        idx_mapping = inputs.idx_mapping
        temperature = settings.temperature[idx_mapping]
        self.writer.upload(
            Header(
                num_reqs=len(idx_mapping),
                budget=inputs.budget,
                width=plan.width,
                window=plan.window or NO_WINDOW,
                copy=plan.copy,
                tree=plan.tree,
                forced=forced,
                max_model_len=inputs.max_model_len,
                successors=plan.successors and self.guide.hints is not None,
            ),
            idx_mapping=idx_mapping,
            num_fixed=inputs.num_fixed,
            max_draft_len=inputs.max_draft_len,
            emits=inputs.emits,
            steered=settings.steered[idx_mapping],
            lora_slot=-1 if inputs.lora_slot is None else inputs.lora_slot,
            temperature=temperature,
            draft_temperature=temperature * self.config.follow_noise,
            top_k=settings.top_k[idx_mapping],
            top_p=settings.top_p[idx_mapping],
            min_p=settings.min_p[idx_mapping],
            seeds=settings.seeds[idx_mapping],
        )
