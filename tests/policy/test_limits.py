"""Whatever the engine, the load and the reports, a fitted plan is one that the runner can run."""

import random
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from tests.policy.world import CHAINS, SIZES, TREES
from vllm_dflash.options import Options
from vllm_dflash.spec_decode.policy import make_policy, most_uniform_drafts
from vllm_dflash.spec_decode.policy.plan import Forecast, Limits, Load, Outcome, Plan
from vllm_dflash.spec_decode.policy.shapes import chain_width, pad, reserved


def random_engine(rng, policy):
    depth, most = rng.choice([0, 1, 2, 3, 7, 15]), rng.choice([1, 3, 20, 256])
    delegated = depth > 0 and rng.random() < 0.2
    copy = not depth or rng.random() < 0.5
    block = not depth or rng.random() < 0.5
    top = 0 if delegated and not (block and copy) else rng.choice([0, 24, 256, 480])
    nodes = rng.choice([0, 1, 4, 31]) if top and depth and policy != "ema" and not delegated else 0
    limits = Limits(
        depth,
        block=block,
        max_draft_len=max(depth, rng.choice([2, 16])) if copy else depth,
        max_requests=most,
        request_sizes=(*(size for size in SIZES if size < most), most),
        token_sizes=tuple(size for size in SIZES if size <= top),
        copy=copy,
        tree_nodes=nodes,
        tree_requests=min(most, rng.choice([1, 8, 32])) if nodes else 0,
        tree_tokens=min(top, rng.choice([16, 128])) if nodes else 0,
        window=depth > 0 and not delegated,
        delegated=delegated,
        portable=top > 0 and rng.random() < 0.5,
        successors=depth > 0 and not delegated and rng.random() < 0.5,
    )
    full, widths, slots = chain_width(limits), None, None
    if policy == "ema" and limits.block and full < 3:
        return random_engine(rng, policy)
    if policy != "ema" and rng.random() < 0.3:
        widths = tuple(sorted({rng.randint(1, full), rng.randint(1, full)}))
    if policy == "ema" and not limits.block and rng.random() < 0.5:
        slots = {str(size): {"candidate_steps": rng.sample(range(9), 2)} for size in (2, 8)}
    window, tree = rng.choice(["auto", None, 64]), rng.choice(["auto", nodes])
    return Options(policy, widths, slots, window, tree), limits


def check(policy, options, limits, planned, plan, load):
    requests, sizes = len(load.requests), limits.token_sizes
    assert 1 <= plan.width <= planned.width and plan.depth <= planned.depth
    assert plan.tree <= planned.tree and plan.copy <= planned.copy <= limits.copy
    assert requests <= plan.rows <= requests * plan.width
    assert reserved(plan, limits) <= reserved(planned, limits)
    if options.draft_window != "auto" or not limits.window:
        assert plan.window == (options.draft_window if options.draft_window != "auto" else None)
    assert plan.successors <= limits.successors and plan.backend <= limits.portable
    if not requests:
        return
    assert not plan.depth or plan.mode in policy.modes(pad(limits.request_sizes, requests))
    if plan.tree:
        assert plan.depth and not load.uniform and plan.width <= limits.tree_nodes + 1
        assert requests <= limits.tree_requests and plan.rows + load.prefill <= limits.tree_tokens
    else:
        assert plan.width - 1 == reserved(plan, limits)
    if load.uniform or not sizes or plan.rows + load.prefill > sizes[-1]:
        assert not plan.tree and plan.rows == requests * plan.width
        assert requests <= policy.widths()[plan.width]
        assert load.uniform or not sizes or options.policy != "auto"
    if options.widths and not (plan.tree and (options.tree != "auto" or options.policy != "auto")):
        assert plan.rows / requests in (1, *options.widths) or options.policy == "fixed"
        assert plan.rows <= requests * max(options.widths)


def random_outcome(rng, limits, plan, load):
    requests = len(load.requests)
    verified = [rng.randint(0, plan.rows // requests - 1) for _ in range(requests)]
    accepted = [min(count, reserved(plan, limits), rng.randint(0, 9)) for count in verified]
    forecast = None
    if requests and (plan.depth or plan.copy) and not limits.stock_drafts and rng.random() < 0.9:
        draw = np.random.default_rng(rng.getrandbits(32))
        shape = min(requests, 64), rng.choice([0, 1, 8, 40])
        chance = -np.sort(-draw.random(shape)) * rng.choice([0, 0.5, 1])
        forecast = Forecast(chance, draw.integers(0, plan.depth + 1, shape), chance > 0.2)
    draft, verify, wall = (rng.choice([0, 0.01, 1, 3, 3, 3, 4, 5000]) for _ in range(3))
    return Outcome(plan, load, accepted, verified, draft, verify, wall or None, forecast)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["auto", "ema", "fixed"])
def test_fitted_plans_obey_the_limits(name, seeds=range(60)):
    for seed in seeds:
        rng = random.Random(seed)
        options, limits = random_engine(rng, name)
        policy, pending = make_policy(options, limits), deque()
        assert policy.widths()[1] == limits.max_requests
        largest = max(limits.token_sizes, default=np.inf)
        for step in range(60):
            if step % 15 == 0:
                usual = rng.choice([1, 2, 8, 17, 33, 256])
                context, rare = rng.choice([1, 300, 9000]), rng.choice([0.1, 0.1, 0.9])
            counts = [usual if rng.random() < 0.8 else rng.randint(0, usual + 2) for _ in range(2)]
            before, after = (list(map(str, range(min(n, limits.max_requests)))) for n in counts)
            planned = policy.plan(Load(before, len(before) * context, uniform=rng.random() < rare))
            prefill = rng.choice([0, 0, 1, 20, 200, 5000]) if step % 30 < 15 else 0
            uniform = rng.random() < rare or len(after) + prefill > largest
            load = Load(after, len(after) * context, prefill, uniform)
            plan = policy.fit(planned, load)
            load = replace(load, uniform=uniform or plan.backend)
            check(policy, options, limits, planned, plan, load)
            if step == 20 and (guard := getattr(policy, "guard", None)):
                guard.compare(1, 2, policy.now)
            pending.append(random_outcome(rng, limits, plan, load))
            while len(pending) > rng.randint(0, 2):
                policy.observe(pending.popleft())
            assert 0 < (getattr(policy, "speedup", None) or 1) < np.inf


@pytest.mark.parametrize("name", ["auto", "ema", "fixed"])
def test_no_uniform_step_has_more_drafts_than_start_up_counts(name):
    for seed in range(200):
        rng = random.Random(seed)
        options, limits = random_engine(rng, name)
        limits = replace(limits, max_requests=rng.choice([1, 256, 700, 4096]))
        sizes = limits.max_requests, limits.max_draft_len, max(limits.token_sizes, default=0)
        widths = make_policy(options, limits).widths()
        most = max((width - 1) * requests for width, requests in widths.items())
        assert most <= most_uniform_drafts(options, *sizes)


def test_fixed_runs_the_whole_draft_and_a_tree_where_it_fits():
    policy = make_policy(Options(policy="fixed"), TREES)

    def fitted(requests, **step):
        load = Load(list(map(str, range(requests))), 0)
        return policy.fit(policy.plan(load), replace(load, **step))

    assert fitted(2) == Plan(7, 48, 96, tree=True, copy=True)
    assert fitted(2, prefill=500) == fitted(2, uniform=True) == Plan(7, 16, 32, copy=True)
    assert fitted(11) == Plan(7, 16, 176, copy=True)
    assert make_policy(Options(policy="fixed"), CHAINS).plan(Load(["a"], 0)) == Plan(7, 8, 8)


def test_auto_asks_for_few_graphs():
    block, eagle = (make_policy(Options(), replace(TREES, block=flag)) for flag in (True, False))
    assert [len(block.modes(size)) for size in (1, 32, 256)] == [2, 5, 3]
    assert [len(eagle.modes(size)) for size in (1, 256)] == [7, 4]
    assert list(block.widths()) == [1, 3, 5, 8]
