"""What steps cost, learned from live ones."""

import math
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from vllm_dflash.spec_decode.policy.auto.host import HostTime
from vllm_dflash.spec_decode.policy.auto.menu import Way
from vllm_dflash.spec_decode.policy.auto.surface import Surface
from vllm_dflash.spec_decode.policy.plan import MASK_THREADS, Limits, Load, Outcome
from vllm_dflash.spec_decode.policy.shapes import is_ragged, pad

# The first guess at a cost's shape is a roofline: this many tokens of arithmetic, or of context,
# take as long as reading the weights.
RIDGE_TOKENS = 300
RIDGE_CONTEXT = 50_000
MASK_TOKENS = 2  # a first guess at the cost of a row's mask on all threads, in tokens of arithmetic
TREE_FANOUT = 4  # a guess at the rows per request in each pass of a tree drafted depth by depth


class StepKind(IntEnum):
    """How a step runs. Each has its own costs."""

    RAGGED = 0
    UNIFORM = 1
    MIXED = 2  # uniform, with a prefill, which usually means no full graph

    @staticmethod
    def of(limits: Limits, load: Load) -> "StepKind":
        if is_ragged(limits, load) and len(load.requests) + load.prefill <= limits.token_sizes[-1]:
            return StepKind.RAGGED
        return StepKind.fallback(load.prefill)

    @staticmethod
    def fallback(prefill: int) -> "StepKind":
        return StepKind.MIXED if prefill else StepKind.UNIFORM


def mask_load(load: Load) -> float:
    """How much a row's mask weighs: 1 if every request has a grammar, and no thread is lacking."""
    share = load.grammars and max(math.ceil(8 * load.grammars / len(load.requests)), 2) / 8
    return share * MASK_THREADS / load.mask_threads


def as_rows(prefill: int, masked: float) -> int:
    """The rows that cost as much as these prompt tokens, which need no masks."""
    return round(prefill / (1 + MASK_TOKENS * masked))


def _coordinates(tokens: float, requests: int, context: int, tree: bool) -> list[float]:
    """Coordinates in which a distance of 1 loses most of the correlation between two costs."""
    return [
        math.log2(tokens) / 3,
        math.log2(requests) / 5,
        math.log2(context + RIDGE_CONTEXT / 10) / 4,
        0.3 * tree,
    ]


class Costs:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.drafts = Surface()
        self.verifies = Surface()
        # On the portable path another kernel attends in the fallback, at a cost of its own.
        self.fallbacks = Surface() if limits.portable else self.verifies
        self.host = HostTime()

    @property
    def measured(self) -> bool:
        return bool(self.verifies.cells or self.fallbacks.cells)

    def observe(self, outcome: Outcome, now: int) -> None:
        plan = outcome.plan
        load = outcome.load
        limits = self.limits
        requests = len(load.requests)
        path = StepKind.of(limits, load)
        way = Way.of(plan)
        as_drafted = limits.delegated and path is not StepKind.RAGGED
        rows = requests + sum(outcome.verified) if as_drafted else plan.rows
        masked = mask_load(load)
        tokens = rows + as_rows(load.prefill, masked)
        if path is StepKind.RAGGED:
            tokens = pad(limits.token_sizes, tokens)
        device = outcome.draft_ms + outcome.verify_ms
        if way.depth:
            point, guess = self._draft_point(way, requests, load.context, plan.window)
            self.drafts.add(point, outcome.draft_ms / guess, now)
        # Copying is too cheap for a model of its own, so it counts as part of the verify.
        ms = outcome.verify_ms if way.depth else device
        if masked and outcome.wall_ms is not None:
            # Host and device wait for each other, and the host works for every row: count it all.
            ms += max(outcome.wall_ms - device, 0)
        point = self._verify_point(way, path, tokens, requests, load.context, masked)
        guess = self._verify_guess(tokens, load.context, masked)
        (self.verifies if path is StepKind.RAGGED else self.fallbacks).add(point, ms / guess, now)
        if outcome.wall_ms is not None and not masked:
            self.host.add(self.host_key(way, path, requests), device, outcome.wall_ms)

    def refit(self, now: int) -> None:
        self.drafts.refit(now)
        self.verifies.refit(now)
        self.fallbacks.refit(now)
        self.host.refit(now)

    def draft_ms(
        self, ways: Sequence[Way], requests: int, context: int, window: int | None
    ) -> np.ndarray:
        """[2, ways]: expected and hoped-for."""
        points = [self._draft_point(way, requests, context, window) for way in ways]
        coordinates, guesses = zip(*points, strict=True)
        return self.drafts.predict(np.array(coordinates)) * guesses

    def verify_ms(
        self,
        way: Way,
        path: StepKind,
        tokens: np.ndarray,
        requests: int,
        context: int,
        masked: float,
    ) -> np.ndarray:
        """[2, tokens]: expected and hoped-for, for rising token counts."""
        point = self._verify_point(way, path, 1, requests, context, masked)
        coordinates = np.array([point]).repeat(len(tokens), 0)
        coordinates[:, 0] = np.log2(tokens) / 3
        surface = self.verifies
        other = self.fallbacks
        if path is not StepKind.RAGGED:
            surface, other = other, surface
        surface = surface if len(surface.weights) else other  # the better guess, until it has run
        ms = surface.predict(coordinates) * self._verify_guess(tokens, context, masked)
        # Even the optimistic estimate does not fall as tokens are added.
        ms[1] = np.minimum(ms[0], np.maximum.accumulate(ms[1]))
        return ms

    @staticmethod
    def host_key(way: Way, path: StepKind, requests: int) -> Hashable:
        return way.depth > 0, path, round(math.log2(requests))

    @staticmethod
    def _fixed(context: int) -> float:
        return 1 + context / RIDGE_CONTEXT

    def _verify_guess(self, tokens: Any, context: int, masked: float) -> Any:
        return tokens * (1 + MASK_TOKENS * masked) / RIDGE_TOKENS + self._fixed(context)

    @staticmethod
    def _verify_point(
        way: Way, path: StepKind, tokens: int, requests: int, context: int, masked: float
    ) -> list[float]:
        # What ran before the verify matters when the device waits for the host in between.
        before = (2 if way.depth else way.copy) * (0.04 if path is StepKind.RAGGED else 0.4)
        return [
            *_coordinates(tokens, requests, context, way.tree),
            0.7 * path,
            before,
            masked and 1 + masked,
        ]

    def _draft_point(
        self, way: Way, requests: int, context: int, window: int | None
    ) -> tuple[list[float], float]:
        """The coordinates of a draft, and a guess at its cost."""
        padded = pad(self.limits.request_sizes, requests)
        context = min(context, requests * window) if window else context
        if self.limits.block:
            passes = 1
            tokens = padded * (way.depth + 1)
        else:
            passes = way.depth
            tokens = padded * (TREE_FANOUT if way.tree else 1)
        guess = 0.1 * passes * (tokens / RIDGE_TOKENS + self._fixed(context))
        return _coordinates(passes * tokens, padded, context, way.tree), guess
