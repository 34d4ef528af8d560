"""On the portable path, `auto` takes whichever attention kernel is the faster."""

from dataclasses import replace

import pytest

from tests.policy.scenarios import USELESS
from tests.policy.world import TREES, Phase, World

PORTABLE = replace(TREES, portable=True)
SLOW, FAST = World(PORTABLE, our_kernel=4), World(PORTABLE, backend_kernel=1.3)
CONTEXTS = [Phase(8), Phase(8, context=30_000), Phase(1), Phase(32, context=8000)]


def on_backend(run, start=200):
    plans = run.plans(start)
    return sum(plan.backend for plan in plans) / len(plans)


def test_a_slow_kernel_loses_the_long_contexts_and_keeps_the_short():
    runs = SLOW.run(*CONTEXTS)
    assert [round(on_backend(run)) for run in runs] == [0, 1, 0, 1]
    assert min(run.score(200) for run in runs) > 0.95


def test_a_fast_kernel_keeps_every_load_and_the_trials_cost_little():
    runs = FAST.run(*CONTEXTS)
    assert all(0 < on_backend(run, 0) < 0.1 for run in runs)
    assert min(run.score(200) for run in runs) > 0.97


def test_a_kernel_that_is_far_behind_is_not_tried_again_at_every_load():
    *_, run = replace(SLOW, our_kernel=10).run(*(Phase(n, 200, context=8000) for n in (16, 64)))
    assert on_backend(run, 0) == 1


def test_plain_decoding_moves_too():
    [run] = SLOW.run(Phase(32, accept=USELESS, context=8000))
    assert on_backend(run) > 0.95 and run.score(200) > 0.97


@pytest.mark.parametrize("prefills", [0.15, 0.9])
def test_steps_with_a_prompt_are_priced_on_their_own(prefills):
    """The fallback's host is slow with a prompt, which only long contexts make up for."""
    world = replace(SLOW, fallback_host_ms=(1, 30))
    phases = (Phase(32, 500, context=context, prefills=prefills) for context in (2000, 30_000))
    for run, expected in zip(world.run(*phases), (0, 1), strict=True):
        taken = [plan.backend for plan, load, *_ in run.steps[300:] if load.prefill]
        assert sum(taken) / len(taken) == pytest.approx(expected, abs=0.25)
