"""Copying beside vLLM's own speculator, for drafters that no proposer of ours runs."""

from unittest import mock

import pytest

from tests.engine import drafts, traffic
from tests.engine.cases import GRAMMARS, ask, assert_right
from tests.engine.engines import launch, run_checks
from tests.engine.steps import accepted, chain, following, random_plans, warm, watch
from tests.support import (
    EMULATED,
    ON_FALLBACK,
    assert_matches_transformers,
    forked,
    generate,
    prompts,
    worker,
)
from vllm_dflash import emulator
from vllm_dflash.spec_decode.policy.plan import Plan

HELD = {"use_local_argmax_reduction": True}  # which only vLLM's speculators do


def copies_outrun_the_drafter(llm):
    limits = warm(llm)
    bias = dict(logit_bias={40: 100.0}, logprobs=None, max_tokens=40)
    with following(llm, chain(llm, width=limits.max_draft_len + 1, copy=True)) as steps:
        (output,) = generate(llm, [[40] * 20], **bias)
    assert list(output.outputs[0].token_ids) == [40] * 40
    assert max(n for step in steps for n in step.accepted) > limits.depth
    assert all(step.captured == limits.block for step in steps)


def a_copys_rows_fit_the_drafters_graph(llm):
    speculator = worker(llm).model_runner.speculator
    if not hasattr(speculator, "_precompute_context_kv"):  # only block drafters store a context
        return
    widest = chain(llm, width=warm(llm).max_draft_len + 1, copy=True)
    store = speculator._precompute_context_kv
    with (
        following(llm, widest),
        mock.patch.object(speculator, "_precompute_context_kv", wraps=store) as outside_graphs,
    ):
        # One request's rows would fit anyway, as its graph is padded to four requests.
        assert_matches_transformers(generate(llm, prompts(4, 5), max_tokens=12))
    assert not outside_graphs.called


def the_drafter_still_drafts(llm):
    with following(llm, chain(llm), Plan()) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=12))
    with following(llm, chain(llm)) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=12))
    assert accepted(steps)


def either_step_hands_over_the_same(llm):
    """The output cannot show a drafter that reads the wrong rows: that only costs acceptance."""
    if not warm(llm).block:
        return
    # The first leaves rows of its budget unused, and the second cuts chains short.
    plans = chain(llm, width=8, copy=True), chain(llm, width=2), chain(llm)
    found = []
    for fields in {}, ON_FALLBACK:
        with following(llm, *plans) as steps, drafts.recording(llm) as chains:
            generate(llm, prompts(5, 30, 70, seed=2), max_tokens=20, **fields)
        assert {step.captured for step in steps if step.prefill} == {not fields}
        assert not any(step.missed_graph for step in steps if step.captured)
        found.append({text: tokens for text, (tokens, _) in chains.items()})
    captured, fallback = found
    same = [captured[text] == fallback[text] for text in captured.keys() & fallback.keys()]
    assert len(same) > 8 and sum(same) >= (1 if EMULATED else 0.7) * len(same)


def a_lone_prompt_is_drafted_for_at_once(llm):
    """Or its first step would verify what the request before it left behind."""
    with following(llm, chain(llm)) as steps:
        for _ in range(2):
            assert_matches_transformers(generate(llm, prompts(9), max_tokens=6))
    assert [step.plan.depth for step in steps if step.prefill][-1] == warm(llm).depth


def any_plan_samples_as_plain_decoding(llm, plain):
    with random_plans(llm) as steps:
        assert_right(ask(llm, ["temperature", "top-k", "regex", "penalties"]), plain)
    assert accepted(steps, lambda step: step.plan.copy)


def auto_copies(llm):
    with watch(llm) as steps:
        assert_matches_transformers(generate(llm, prompts(6), max_tokens=12))
    assert accepted(steps, lambda step: step.plan.copy)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("drafter", "is_async"),
    [
        pytest.param("dspark", True, marks=pytest.mark.oldest_vllm),
        pytest.param("dflash", False, marks=pytest.mark.slow),
        pytest.param("eagle3", False, marks=pytest.mark.slow),
        pytest.param("eagle3", True, marks=pytest.mark.slow),
    ],
)
@forked
def test_a_copy_replaces_or_extends_the_speculators_drafts(drafter, is_async, plain):
    spec = HELD | {"num_speculative_tokens": 3}
    flags = GRAMMARS | dict(async_scheduling=is_async, max_num_batched_tokens=48)
    llm = launch("qwen3", drafter, spec=spec, **flags)
    limits = warm(llm)
    assert limits.delegated and (limits.depth, limits.max_draft_len) == (3, 15)
    assert worker(llm).model_runner.speculator.num_speculative_steps == 3
    run_checks(
        llm,
        auto_copies,
        copies_outrun_the_drafter,
        a_copys_rows_fit_the_drafters_graph,
        the_drafter_still_drafts,
        either_step_hands_over_the_same,
        a_lone_prompt_is_drafted_for_at_once,
        (any_plan_samples_as_plain_decoding, plain),
        (traffic.grammars_take_drafts, plain),
        traffic.reach_max_model_len,
    )


@pytest.mark.slow
@forked
def test_a_model_with_its_own_rejection_sampler_keeps_vllms_step():
    if EMULATED:
        emulator.install()
    from vllm.v1.worker.gpu import model_runner

    import vllm_dflash.model_executor.worker.runner  # noqa: F401, it must see the real class

    own = type("OwnSampler", (model_runner.RejectionSampler,), {})
    with mock.patch.object(model_runner, "RejectionSampler", own):
        llm = launch("qwen3", "dspark", spec=HELD)
    with watch(llm) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=12))
    assert accepted(steps) and not any(step.captured or step.plan.copy for step in steps)
