"""Notices a drafter whose drafts are almost never accepted."""

from vllm_dflash.spec_decode.policy.plan import Outcome

ENOUGH = 300  # verifies of one request's drafts
NEAR_ZERO = 0.05  # the share of those that accept anything


class AcceptanceWatch:
    def __init__(self) -> None:
        self.tries = 0
        self.hits = 0
        self.fired = False

    def observe(self, outcome: Outcome) -> bool:
        """True once, after the first long stretch in which next to nothing was accepted."""
        if self.fired or not outcome.plan.depth:
            return False
        counts = list(zip(outcome.accepted, outcome.verified, strict=True))
        if outcome.plan.copy:
            # Copied text must not vouch for the drafter: leave out the requests that had some on
            # offer, and those that the forecast does not cover.
            if (forecast := outcome.forecast) is None:
                return False
            copied = ((forecast.depth == 0) & (forecast.chance > NEAR_ZERO)).any(axis=1)
            counts = [pair for pair, skip in zip(counts, copied.tolist(), strict=False) if not skip]
        self.tries += sum(verified > 0 for _, verified in counts)
        self.hits += sum(accepted > 0 for accepted, _ in counts)
        if self.tries >= ENOUGH:
            self.fired = self.hits < NEAR_ZERO * self.tries
            self.tries = self.hits = 0
        return self.fired
