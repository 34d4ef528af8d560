"""A simulated engine whose true costs and acceptance are known, and an oracle that knows them."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from vllm_dflash.options import Options
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.plan import Forecast, Limits, Load, Outcome, Plan
from vllm_dflash.spec_decode.policy.shapes import pad

SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 512, 32))
CHAINS = Limits(
    7, True, 7, 256, SIZES[:19], (*SIZES, *range(512, 1024, 64), *range(1024, 2049, 128))
)
TREES = replace(
    CHAINS, max_draft_len=15, copy=True, tree_nodes=47, tree_requests=32, tree_tokens=512
)
UNIFORM = replace(CHAINS, token_sizes=())
BANK = 1024  # drafts are drawn from this many requests' worth
TOKEN_MS = 0.0125  # of arithmetic
MASK_MS = 0.25  # on one core


def dense(tokens):
    return 3 + 0.004 * min(tokens, 128) + TOKEN_MS * 64 * max(0, math.ceil(tokens / 64) - 2)


def experts(tokens):
    return 2 + 14 * (1 - (1 - 8 / 128) ** tokens) + TOKEN_MS * tokens


@dataclass(frozen=True)
class Phase:
    requests: int
    steps: int = 400
    accept: float = 0.62  # the mean chance of a draft, given those before it
    context: int = 200  # per request
    prefills: float = 0  # the share of steps with one
    copyable: float = 0  # the share of requests with text to copy
    trained_to: float = math.inf  # the drafter fails if it sees more context
    needs: int = 0  # the drafter does badly if it sees less
    slowdown: float = 1
    cores: int = 0  # if set, every request has a grammar


@cache
def bank(accept, copyable, way):
    """True chances, likeliest first, with depths, chain flags and whether each is accepted."""
    depth, tree, copy = way
    rng = np.random.default_rng(0)
    given = rng.beta(1.5 * accept, 1.5 * (1 - accept), (BANK, 7))
    chain, luck = given.cumprod(1), rng.random((BANK, 1))
    # A draft is accepted if the request's luck lies between `low` and `low + chance`.
    chance, low, depths = [chain], [0 * chain], [np.arange(1, 8)]
    missed, taken = np.c_[np.ones(BANK), chain[:, :-1]] - chain, 0
    for share in (0.45, 0.22, 0.12, 0.06, 0.03) if tree else ():
        chance.append(missed * share * accept)
        low.append(chain + missed * taken)
        depths.append(depths[0])
        taken += share * accept
    copies = rng.random((BANK, 1)) < (copyable if copy else 0)
    chance = [part * (depths[0] <= depth) * ~copies for part in chance]
    chance.append(copies * 0.85 ** np.arange(1, 16))
    low, depths = np.hstack([*low, np.zeros((BANK, 15))]), np.hstack([*depths, np.zeros(15, int)])
    chance, columns = np.hstack(chance), np.arange(len(depths))
    order = np.argsort(-chance, axis=1, kind="stable")[:, : 57 if tree else 15 if copy else 7]
    hit = (low <= luck) & (luck < low + chance)
    on_chain = (columns < 7) | (depths == 0)
    chance, hit = (np.take_along_axis(part, order, 1) for part in (chance, hit))
    return chance.astype(np.float32), depths[order], on_chain[order], hit


@cache
def mean_gains(accept, copyable, way, drafts, sharers):
    """Accepted drafts by the budget that `sharers` requests share."""
    chance = bank(accept, copyable, way)[0][: BANK // sharers * sharers, :drafts]
    ranked = -np.sort(-chance.reshape(BANK // sharers, -1))
    return np.r_[0, ranked.mean(0).cumsum()]


@dataclass
class World:
    limits: Limits = CHAINS
    verify: object = dense
    host_ms: float = 1.0
    drafter_host_ms: float = 0.0
    overlap: bool = True  # async scheduling
    waits_show: bool = False  # the device's wait for the host is inside `verify_ms`
    outliers: float = 0.01
    # On the portable path: the time that each kernel takes over a context, and the fallback's host.
    our_kernel: float = 1.0
    backend_kernel: float = 1.0
    fallback_host_ms: tuple = (1.0, 5.0)  # without a prompt, and with one
    # With `Plan.successors`: more acceptance once they have been noted, and the cost of a row.
    successor_gain: float = 0.0
    noting_ms: float = 0.0
    noted: float = 0.0  # from 0 to 1
    options: Options = field(default_factory=Options)

    def device_ms(self, phase, plan, load):
        limits, requests = self.limits, len(load.requests)
        tokens = pad(limits.token_sizes, plan.rows + load.prefill)
        kernel = self.backend_kernel if plan.backend else self.our_kernel
        verify = self.verify(tokens) + kernel * load.context / 4e4 * (1 + plan.rows / requests / 64)
        verify += self.noting_ms * plan.rows * plan.successors + 0.3 * plan.backend
        verify = verify * (1.06 if plan.tree else 1) + 0.03 * plan.copy
        padded = pad(limits.request_sizes, requests)
        seen = requests * min(phase.context, plan.window or math.inf) / 3e5
        if limits.block:
            draft = (0.9 + 0.0026 * padded * (plan.depth + 1) + seen) * (plan.depth > 0)
        else:
            draft = plan.depth * (0.25 + 0.002 * padded * (4 if plan.tree else 1) + seen / 4)
        return (draft + 0.15 * plan.tree) * phase.slowdown, verify * phase.slowdown

    def step_ms(self, phase, plan, load):
        draft, verify = self.device_ms(phase, plan, load)
        if phase.cores:  # masks are made during the verify, and the rest between steps
            masks, prompt = plan.rows * (MASK_MS / phase.cores + 0.01), TOKEN_MS * load.prefill
            return max(draft, self.host_ms + 0.06 * len(load.requests)) + max(
                verify, masks + prompt
            )
        device = draft + verify
        host = self.host_ms + 0.01 * len(load.requests) + self.drafter_host_ms * (plan.depth > 0)
        host += self.fallback_host_ms[load.prefill > 0] * plan.backend
        return max(device, host) if self.overlap else device + host

    def source(self, phase, plan):
        seen = min(phase.context, plan.window or math.inf)
        accept = 0.03 if seen > phase.trained_to else 0.25 if seen < phase.needs else phase.accept
        if plan.successors:
            accept += self.successor_gain * round(4 * self.noted) / 4
        return accept, phase.copyable, (plan.depth, plan.tree, plan.copy)

    def worth(self, phase, plan, load, drafted=None):
        """A step's expected tokens, and its time less what its prefill must cost anyway."""
        requests = len(load.requests)
        ms = self.step_ms(phase, plan, load) - TOKEN_MS * load.prefill
        if plan.width == 1:
            return requests, ms
        sharers = requests if self.limits.token_sizes and not plan.backend else 1
        gains = mean_gains(*self.source(phase, drafted or plan), plan.width - 1, sharers)
        budget = min((plan.rows - requests) * sharers // requests, len(gains) - 1)
        return requests + gains[budget] * requests / sharers, ms

    def choices(self, policy, load, window):
        """Every plan that has graphs, by way of drafting."""
        limits, requests = self.limits, len(load.requests)
        yield [Plan(rows=requests, backend=backend) for backend in {False, limits.portable}]
        for depth, tree in [(0, False), *policy.modes(pad(limits.request_sizes, requests))]:
            width = 1 + (
                limits.tree_nodes if tree else limits.max_draft_len if limits.copy else depth
            )
            if limits.token_sizes:
                sizes = [s for s in limits.token_sizes if not tree or s <= limits.tree_tokens]
                rows = {min(size - load.prefill, requests * width) for size in sizes}
                shapes = [(width, count) for count in rows if count >= requests]
            else:
                shapes = [(w, requests * w) for w in policy.widths() if w <= width]
            plans = [Plan(depth, *shape, tree, limits.copy, window) for shape in shapes]
            if limits.portable and not tree:
                chains = [(w, requests * w) for w in policy.widths() if w <= width]
                plans += [Plan(depth, *c, False, limits.copy, window, backend=True) for c in chains]
            yield plans

    def oracle(self, policy, phase, loads):
        """The best rate of any one way and window, with the best rows for each step."""
        counts, best = Counter(loads), 0
        for window in (None, 2048, 256) if self.limits.window else (None,):
            for by_load in zip(*(self.choices(policy, x, window) for x in counts), strict=True):
                tables = [
                    times * np.array([self.worth(phase, plan, load) for plan in plans])
                    for (load, times), plans in zip(counts.items(), by_load, strict=True)
                    if plans
                ]
                rate = 0
                for _ in range(6 if len(tables) == len(counts) else 0):  # Dinkelbach's method
                    tokens, ms = sum(table[(table @ (1, -rate)).argmax()] for table in tables)
                    rate = tokens / ms
                best = max(best, rate)
        return best

    def outcome(self, rng, phase, plan, drafted, load, calibration):
        requests = len(load.requests)
        picks = rng.integers(BANK, size=requests)
        chance, depth, on_chain, hit = (part[picks] for part in bank(*self.source(phase, drafted)))
        offered = chance[:, : plan.width - 1]
        chosen = offered > 0
        if self.limits.token_sizes and not plan.backend and plan.width > 1:
            ranks = (-offered).argsort(axis=None, kind="stable").argsort()
            chosen &= ranks.reshape(offered.shape) < plan.rows - requests
        accepted = (hit[:, : plan.width - 1] & chosen).sum(1)
        forecast = None
        if (plan.depth or plan.copy) and not self.limits.stock_drafts:
            claimed = np.where(depth > 0, np.minimum(chance * calibration, 1), chance)
            forecast = Forecast(claimed[:64], depth[:64], on_chain[:64])

        draft, verify = self.device_ms(phase, plan, load)
        wall = self.step_ms(phase, plan, load)
        if self.waits_show:
            verify = wall - draft
        noise = 1 + rng.normal(size=3) * (0.01, 0.01, 0.08)
        times = np.array([draft, verify, wall]) * noise
        shape = plan.mode, pad(self.limits.token_sizes, plan.rows + load.prefill)
        if rng.random() < self.outliers * (1 if shape in self.used else 30):
            times[[rng.integers(2), 2]] += rng.exponential(30)
        self.used.add(shape)
        counts = accepted.tolist(), chosen.sum(1).tolist()
        return Outcome(plan, load, *counts, *times.tolist(), forecast)

    def run(self, *phases, seed=0, policy=None):
        """One `Run` for each phase. Outcomes arrive two steps late."""
        rng, self.used = np.random.default_rng(seed), set()
        policy = policy or make_policy(self.options, self.limits)
        pending, drafted, believed, runs = deque(), Plan(), 0.75, []
        for phase in phases:
            run, names = Run(self, policy, phase), tuple(map(str, range(phase.requests)))
            for _ in range(phase.steps):
                prefill, ids = 0, names
                if rng.random() < phase.prefills:
                    prefill, ids = 50 + 37 * int(rng.integers(8)), names[1:]
                load = Load(ids, len(ids) * phase.context)
                if phase.cores:
                    load = replace(load, grammars=len(ids), mask_threads=phase.cores)
                plan = policy.plan(load)
                load = replace(load, prefill=prefill)
                plan = policy.fit(plan, load)
                load = replace(load, uniform=plan.backend)
                self.noted = min(self.noted + 1 / 36, 1) if plan.successors else 0.9 * self.noted
                drafted = drafted if self.limits.delegated else plan
                # The device's calibration starts too high, and follows the truth with a lag.
                accept = self.source(phase, drafted)[0]
                outcome = self.outcome(rng, phase, plan, drafted, load, believed / accept)
                if plan.depth:
                    believed += (accept - believed) * min(0.2, sum(outcome.verified) / 300)
                pending.append(outcome)
                run.steps.append((plan, load, *self.worth(phase, plan, load, drafted)))
                drafted = plan
                if len(pending) > 1:
                    policy.observe(pending.popleft())
            runs.append(run)
        return runs


@dataclass
class Run:
    world: World
    policy: object
    phase: Phase
    steps: list = field(default_factory=list)  # plan, load, expected tokens, ms

    def score(self, start=0):
        """The expected rate from step `start` on, as a share of the oracle's."""
        _, loads, tokens, ms = zip(*self.steps[start:], strict=True)
        return sum(tokens) / sum(ms) / self.world.oracle(self.policy, self.phase, loads)

    def plans(self, start=0):
        return [step[0] for step in self.steps[start:]]
