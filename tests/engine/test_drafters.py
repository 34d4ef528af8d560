"""Each family of drafter proposes what vLLM's own speculator proposes, and stays exact."""

from unittest import mock

import pytest

from tests.engine import drafts, models, traffic
from tests.engine.cases import GRAMMARS, elsewhere
from tests.engine.engines import launch, run_checks
from tests.engine.steps import accepted, assert_speculated, following, richest, warm, watch
from tests.support import (
    assert_matches_transformers,
    drafter,
    forked,
    generate,
    prompts,
    speculation,
    worker,
)

# Stock's method, its drafts, and a function for the target and the drafter.
FAMILIES = {
    "dspark": (4, lambda: ("qwen3", "dspark")),
    "dflash": (3, lambda: (models.sliding_target(), models.sliding_drafter())),
    "eagle3": (3, lambda: ("qwen3", drafter("eagle3", draft_vocab_size=96))),
    "eagle": (3, lambda: ("llama", models.eagle())),
    "mtp": (3, lambda: (models.mimo(), None)),
}
RARER = [pytest.param(family, marks=pytest.mark.slow) for family in ("eagle", "mtp")]


def accepted_by_position(llm, target):
    """One prompt takes two chunks."""
    before = speculation(llm)
    outputs = generate(llm, prompts(3, 22, 70, seed=8), max_tokens=14)
    assert_matches_transformers(outputs, target)
    after = speculation(llm)
    counts = zip(after.accepted_by_position, before.accepted_by_position, strict=True)
    return [after.drafts - before.drafts, *(new - old for new, old in counts)]


def start_family(family, **arguments):
    depth, pair = FAMILIES[family]
    spec = {"num_speculative_tokens": depth}
    llm = launch(*pair(), spec=spec, graphs=False, async_scheduling=False, **arguments)
    return llm, pair()[0]


@pytest.fixture
def stock(family):
    return elsewhere(lambda: accepted_by_position(*start_family(family, method=family)))


@pytest.mark.parametrize("family", ["dspark", "dflash", "eagle3", *RARER])
@forked
def test_fixed_accepts_what_stock_accepts(family, stock):
    mock.patch("vllm_dflash.spec_decode.chunks.MOST_ROWS", 12).start()  # as in a large batch
    llm, target = start_family(family, options={"policy": "fixed"})
    assert warm(llm).token_sizes
    assert accepted_by_position(llm, target) == stock
    assert stock[0] > stock[2] > 0
    if family == "dspark":
        drafts.window_hides_old_tokens(llm)


@forked
def test_trees_from_the_targets_own_mtp_layer():
    """Its drafter reads the last hidden state, which shares a buffer with the head's input."""
    mock.patch("vllm_dflash.spec_decode.chunks.MOST_ROWS", 7).start()  # as in a large batch
    llm = launch(models.mimo(), options={"policy": "fixed", "tree": 7, "copy": True})
    run_checks(
        llm,
        (traffic.change_plans, models.mimo(), (1, 13), 10),
        (drafts.drafts_depend_only_on_the_text, False),
    )


@pytest.mark.slow
@forked
def test_a_large_batch_drafts_narrower_eagle_trees():
    mock.patch("vllm_dflash.spec_decode.step.drafting.CHEAP_ROWS", 12).start()
    llm = launch("qwen3", "eagle3", spec={"num_speculative_tokens": 3}, graphs=False)
    warm(llm)
    with following(llm, richest(llm)) as steps:
        outputs = generate(llm, prompts(3, 9, 14, 20), max_tokens=10)
    assert_matches_transformers(outputs)
    assert accepted(steps, lambda step: step.plan.tree)
    # Four requests get three nodes at each of three depths.
    written = worker(llm).model_runner.parts.drafting.pool.cost[3].nonzero()
    assert written.max() == 3 * 3 - 1


@forked
def test_no_drafter_copies_from_the_requests_own_text(plain):
    llm = launch("qwen3", options={"successors": False}, **GRAMMARS)
    with watch(llm) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=20))
    assert_speculated(steps)
    assert not any(step.plan.depth or step.missed_graph for step in steps)

    # The row's last owner had text to copy. This one has none, as no token comes twice.
    with following(llm, richest(llm)) as steps:
        generate(llm, [[20, 21, 22]], max_tokens=2)
    assert steps[1].plan.copy and steps[1].verified == [0]
    run_checks(
        llm,
        traffic.padding_never_unmasks_a_grammar,
        traffic.reach_max_model_len,
        (traffic.churn, plain, 1, 6),
    )
