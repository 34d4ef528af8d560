"""How many nodes a draft holds, and how much cache it needs past a request's last token."""

from vllm_dflash.spec_decode.policy.plan import Mode, Plan

NODES = 64  # rows of a tree, its root included: a node's ancestors fit one int64
POOL = 128  # drafts that compete for those rows
BEAM = 16  # the most nodes that a tree keeps at one depth
STEPWISE_BEAM = 8  # the same where every node costs a row of the drafter's forward pass


def beam_of(mode: Mode, block: bool, reach: int) -> int:
    if not mode.tree:
        return 1
    fits = (POOL - reach) // mode.depth
    if block:
        return min(BEAM, fits)
    return min(STEPWISE_BEAM, fits, (NODES - 1) // max(mode.depth - 1, 1))


def lookahead_of(plan: Plan, block: bool, reach: int) -> int:
    """Cache slots to reserve beyond the scheduled tokens."""
    drafter = plan.depth if block else (plan.depth - 1) * beam_of(plan.mode, block, reach)
    return max(drafter, plan.width - 1 if plan.tree else 0)
