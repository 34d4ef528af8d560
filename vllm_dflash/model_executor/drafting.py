"""Drafting for either kind of step: plan in, a sorted tree per request out."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_dflash.model_executor.graphs import Call
from vllm_dflash.spec_decode.batch import NO_WINDOW, Batch, Header
from vllm_dflash.spec_decode.buffers import Pool, Tree, Verdict
from vllm_dflash.spec_decode.kernels.arrange import arrange
from vllm_dflash.spec_decode.kernels.calibration import Calibration
from vllm_dflash.spec_decode.kernels.copy_match import find_matches
from vllm_dflash.spec_decode.policy.plan import Limits, Mode, Plan, Policy
from vllm_dflash.spec_decode.policy.shapes import pad
from vllm_dflash.spec_decode.proposers.base import Proposer
from vllm_dflash.spec_decode.shapes import beam_of

FORECAST_REQUESTS = 64  # a sample is enough for the policy
CHEAP_ROWS = 128  # up to which a drafter's pass costs little more than reading its weights


class Drafting:
    def __init__(
        self,
        batch: Batch,
        proposer: Proposer | None,
        chains: Tensor,
        sampling: SamplingStates,
        *,
        block: bool,
        copy: bool,
        follow_noise: bool,
        whole_trees: bool,
    ) -> None:
        self.batch, self.proposer, self.chains, self.sampling = batch, proposer, chains, sampling
        self.block, self.copy, self.follow_noise = block, copy, follow_noise
        self.whole_trees = whole_trees
        self.reach = chains.shape[1]
        self.pool = Pool(batch.max_requests, batch.device)
        self.tree = Tree(batch.max_requests, batch.device)
        self.verdict = Verdict(batch.max_requests, self.reach, batch.device)
        self.calibration = Calibration(batch.device)

    def upload(self, plan: Plan, header: Header, rows: np.ndarray, **fields: np.ndarray) -> None:
        """`rows` are the batch's state rows; `fields` are its token counts."""
        sampling = self.sampling
        temperature = sampling.temperature.np[rows]
        self.batch.upload(
            header._replace(
                requests=len(rows),
                width=plan.width,
                window=plan.window or NO_WINDOW,
                copy=plan.copy,
                tree=plan.tree,
            ),
            row=rows,
            temperature=temperature,
            draft_temperature=temperature * self.follow_noise,
            top_k=sampling.top_k.np[rows],
            top_p=sampling.top_p.np[rows],
            min_p=sampling.min_p.np[rows],
            seed=sampling.seeds.np[rows],
            **fields,
        )

    def draft(self, requests: int, mode: Mode) -> None:
        beam = beam_of(mode, self.block, self.reach)
        if not (self.block or self.whole_trees):  # a large batch verifies few nodes per request
            beam = min(beam, max(CHEAP_ROWS // requests, 1))
        if mode.depth:
            assert self.proposer is not None
            self.proposer.draft(self.pool, requests, mode.depth, beam)
        matches = find_matches(self.batch, requests) if self.copy else None
        self.calibration.refresh()
        costs = self.calibration.costs
        arrange(
            self.tree,
            self.chains,
            self.pool,
            self.batch,
            costs,
            matches,
            requests,
            mode.depth,
            beam,
        )

    def learn(self, features: Tensor, query_start: Tensor) -> None:
        """After a step is committed, with the target's features for its rows."""
        requests = min(len(features), self.batch.max_requests)
        self.calibration.count(self.batch, self.tree, self.verdict, requests)
        if self.proposer is not None:
            self.proposer.ingest(features, query_start, self.verdict)

    def forecast(self, drafting: int) -> np.ndarray:
        """Starts a copy to the host."""
        return async_copy_to_np(self.tree.forecast[: min(drafting, FORECAST_REQUESTS)])

    def keys(self, limits: Limits, policy: Policy) -> Iterator[Call]:
        """The arguments of every `draft` that a plan can ask for, largest first."""
        for requests in reversed(limits.request_sizes):
            modes = {*policy.modes(requests), *([Mode(0)] if self.copy else [])}
            for mode in sorted(modes, reverse=True):
                if not mode.tree or requests <= limits.tree_requests:
                    yield requests, mode

    @staticmethod
    def key(limits: Limits, plan: Plan, decoding: int) -> Call:
        return pad(limits.request_sizes, decoding), plan.mode

    def idle(self, tokens: int = 0) -> None:
        """An empty batch: every kernel runs, and writes to no request's state or cache."""
        self.batch.upload(Header(tokens=tokens))
