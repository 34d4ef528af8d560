"""Successors beside a drafter, which cost device time at once and help only later."""

from dataclasses import replace

import pytest

from tests.policy.world import CHAINS, Phase, World
from vllm_dflash.options import Options
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.plan import Load

HELPED = replace(CHAINS, successors=True)


def share(run, start):
    drafting = [plan.successors for plan in run.plans(start) if plan.depth]
    return sum(drafting) / len(drafting)


def test_they_are_kept_at_the_loads_where_they_pay():
    world = World(HELPED, successor_gain=0.05, noting_ms=0.006)
    low, high = world.run(Phase(4, 700), Phase(128, 700, accept=0.8))
    assert share(low, 0) > 0.75 and share(high, 200) < 0.4
    again = world.run(Phase(4, 30), Phase(128, 30, accept=0.8), policy=high.policy)
    assert [share(run, 0) for run in again] == [1, 0]


def test_a_gain_that_needs_noting_first_is_seen():
    [run] = World(HELPED, successor_gain=0.08, noting_ms=0.002).run(Phase(32, 700))
    assert 0.75 < share(run, 0) < 1


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("name", ["auto", "ema", "fixed"])
@pytest.mark.parametrize("allowed", [False, True])
def test_every_policy_starts_with_what_the_limits_allow(name, allowed, block):
    policy = make_policy(Options(policy=name), replace(CHAINS, successors=allowed, block=block))
    load = Load(["a"], 100)
    assert policy.fit(policy.plan(load), load).successors == allowed
