"""What `auto` may choose from. Every entry costs captured graphs, so there are few."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_dflash.spec_decode.policy.plan import Limits, Mode, Plan
from vllm_dflash.spec_decode.policy.shapes import chain_width, pad

SMALL_BLOCKS = 128  # drafter tokens up to which a shallower block is no cheaper
LARGE_BLOCKS = 1.5  # drafter tokens for each row that a step can verify: more only take memory
NARROW = 3  # the greatest width that a uniform step of any size may have
UNIFORM_TOKENS = 2048  # wider uniform steps larger than this never pay


class Way(NamedTuple):
    """Where a step's drafts come from."""

    depth: int = 0
    tree: bool = False
    copy: bool = False

    @staticmethod
    def of(plan: Plan) -> "Way":
        return Way(plan.depth, plan.tree, plan.copy)

    def covers(self, other: "Way") -> bool:
        """Its drafts include all of the other's."""
        return self.depth >= other.depth and self.tree >= other.tree and self.copy >= other.copy


PLAIN = Way()


def _ladder(top: int) -> set[int]:
    return {round(top ** (rung / 3)) for rung in (1, 2, 3)}


class Menu:
    def __init__(self, limits: Limits, widths: Sequence[int] | None, tree_given: bool) -> None:
        self.limits = limits
        self.known_ways: dict[tuple[int, bool], list[Way]] = {}
        full = chain_width(limits)
        depth = limits.depth
        self.given = sorted({min(width, full) for width in widths or ()})
        self.tree_widths = [] if tree_given else self.given  # empty: any mean width
        self.tree_nodes = limits.tree_nodes if limits.token_sizes else 0
        if self.tree_widths:
            self.tree_nodes = min(self.tree_nodes, self.given[-1] - 1)
        self.speculates = (self.given or [full])[-1] > 1

        chains = _ladder(depth)
        trees = set(sorted(_ladder(depth))[-2:])
        if not limits.block:
            chains = {width - 1 for width in self.given} or chains | {1}
            trees = {round(depth * share) for share in (0.45, 0.7, 1)}
        elif limits.delegated:  # vLLM's speculator drafts the whole block or nothing
            chains = {depth}
        self.chain_depths = sorted({min(d, depth) for d in chains} - {0}) if self.speculates else []
        self.tree_depths = sorted(trees - {0}) if self.tree_nodes else []

        drafts = _ladder(depth or full - 1)
        if not limits.token_sizes:  # then these are the only graphs, and finer steps matter
            drafts |= {1, full - 1}
        self.tokens = max(limits.token_sizes, default=UNIFORM_TOKENS)
        listed = self.given or sorted(count + 1 for count in drafts if 0 < count < full)
        self.widths = {1: limits.max_requests}
        for width in listed:
            wide = width > NARROW and not self.given
            most = max(self.tokens, UNIFORM_TOKENS) // width if wide else limits.max_requests
            self.widths[width] = min(most, limits.max_requests)

    def modes(self, padded: int) -> list[Mode]:
        limits = self.limits
        first = -1 if limits.block and padded * (limits.depth + 1) <= SMALL_BLOCKS else 0
        depths = self.chain_depths[first:]
        if limits.block and not self.given:
            most = LARGE_BLOCKS * max(self.tokens, UNIFORM_TOKENS)
            depths = [depth for depth in depths if padded * depth <= most] or depths[:1]
        modes = [Mode(depth) for depth in depths]
        if limits.tree_requests and padded <= pad(limits.request_sizes, limits.tree_requests):
            modes += [Mode(depth, tree=True) for depth in self.tree_depths[first:]]
        return modes

    def ways(self, requests: int, ragged: bool) -> list[Way]:
        """From the cheapest to the richest, which covers the others."""
        if ways := self.known_ways.get((requests, ragged)):
            return ways
        limits = self.limits
        trees = ragged and requests <= min(limits.tree_requests, limits.tree_tokens // 3)
        ways = [PLAIN] if 1 in (self.given or [1]) else []
        if limits.copy and self.speculates:
            ways.append(Way(copy=True))
        modes = self.modes(pad(limits.request_sizes, requests))
        ways += [Way(depth, tree, limits.copy) for depth, tree in modes if trees or not tree]
        self.known_ways[requests, ragged] = ways
        return ways

    def widest(self, way: Way, requests: int) -> int:
        """The most rows that one request may take."""
        if way.tree:
            return self.tree_nodes + 1
        if not way.copy:
            return way.depth + 1
        # Room for a long copy is reserved for every request, out of the scheduler's token budget.
        room = max(way.depth + 1, self.tokens // requests, 4, *self.given)
        return min(self.limits.max_draft_len + 1, room)
