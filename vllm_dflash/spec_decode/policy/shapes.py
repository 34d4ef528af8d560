"""Arithmetic on `Limits` that every policy needs."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from vllm_dflash.spec_decode.policy.plan import Limits, Load, Plan


def pad(sizes: Sequence[int], count: int) -> int:
    """The graph size that holds `count`, or `count` itself beyond the largest."""
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else count


def chain_width(limits: Limits) -> int:
    """The width of the longest chain."""
    return 1 + (limits.max_draft_len if limits.copy else limits.depth)


def reserved(plan: Plan, limits: Limits) -> int:
    """The drafts per request that the scheduler makes room for."""
    return min(plan.width - 1, limits.max_draft_len if plan.copy else plan.depth)


def as_verified(plan: Plan, limits: Limits) -> Plan:
    """Under vLLM's speculator a plan's depth is for the next step: this one takes all drafts."""
    return replace(plan, depth=limits.depth) if limits.delegated else plan


def is_ragged(limits: Limits, load: Load) -> bool:
    return bool(limits.token_sizes) and not load.uniform


def tree_rows(limits: Limits, load: Load) -> int:
    """The most rows that a step with trees can verify; 0 if it cannot take trees."""
    if limits.tree_nodes and is_ragged(limits, load) and len(load.requests) <= limits.tree_requests:
        return max(0, min(limits.tree_tokens, limits.token_sizes[-1]) - load.prefill)
    return 0


def within_max_rows(plan: Plan, limits: Limits, load: Load) -> Plan:
    """A settled plan, with fewer drafts if it has more than `limits.max_rows` rows."""
    count = len(load.requests)
    if count * plan.width <= limits.max_rows:
        return plan
    captured = is_ragged(limits, load) and not plan.backend
    rows = min(plan.rows, limits.max_rows)
    if captured and count < rows <= limits.token_sizes[-1] - load.prefill:
        return plan if rows == plan.rows else replace(plan, rows=rows)
    # The fallback gives every request the plan's whole width.
    if (width := limits.max_rows // count) > 1:
        return replace(plan, width=width, rows=min(plan.rows, count * width))
    return Plan(rows=count, window=plan.window, backend=plan.backend)
