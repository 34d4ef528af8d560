"""Drafts from the target's own successors, with no drafter and beside one."""

from unittest import mock

import pytest
from safetensors.torch import load_file

from tests.engine import hints, models, traffic
from tests.engine.cases import GRAMMARS
from tests.engine.engines import launch, run_checks
from tests.engine.steps import accepted, chain, following, richest, taking_a_branch, warm, watch
from tests.hybrids import models as hybrids
from tests.support import (
    EMULATED,
    assert_matches_transformers,
    drafter,
    forked,
    generate,
    greedy,
    prompts,
    scheduler,
    shared_engine,
    target,
    worker,
)

PROMPT = [20, 21, 22, 23]
TREES = {"tree": 15} if EMULATED else {}  # a lean engine has none unless asked


engine = shared_engine(launch, "qwen3", options=TREES, spec={"num_speculative_tokens": 3})


def table_of(worker):
    return worker.model_runner.parts.drafting.successors.table


@pytest.mark.gpu
@engine
def test_trees_are_exact_and_draft_text_that_cannot_be_copied(llm):
    with following(llm, chain(llm, width=8, tree=True)) as steps, taking_a_branch(llm):
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=14))
    assert accepted(steps) and not any(step.plan.copy or step.missed_graph for step in steps)
    with watch(llm) as steps:  # `auto`
        assert_matches_transformers(generate(llm, prompts(5), max_tokens=6))
    assert accepted(steps, lambda step: step.plan.depth) and all(s.captured for s in steps)


@engine
def test_a_weight_update_forgets_the_lines(llm):
    generate(llm, prompts(4), max_tokens=3)
    table = table_of(worker(llm))
    assert table.keys.any()
    for name in target("qwen3", seed=1), target("qwen3"):
        weights = load_file(name / "model.safetensors")
        worker(llm).reload_weights(weights_iterator=iter(weights.items()))
        assert not table.keys.any()


class Oldest(list):
    def pop(self):
        return super().pop(0)


def first_drafts(llm, *requests, **plan):
    """Serves these one sample at a time. For each: its first drafts' costs, and if one is a copy.

    The prompt holds no favoured token, so a sample that is on its own has no line for it.
    """
    from vllm import envs

    runner, core, found = worker(llm).model_runner, llm.llm_engine, {}
    drafting = runner.parts.drafting
    finish = drafting.finish
    # vLLM would give a finished request's slot, and so overwrite its text, for the very next.
    runner.req_states.free_indices = Oldest(runner.req_states.free_indices)

    def record(inputs, *args):
        if inputs.num_drafting:
            name = runner.req_states.index_to_req_id[inputs.idx_mapping[0]]
            copied = (drafting.pool.bin[0] >= 0) & (drafting.pool.needs[0] == 0)
            costs = drafting.pool.cost[0, :3].masked_fill(drafting.pool.bin[0, :3] < 0, -1).tolist()
            found.setdefault(name, (costs, bool(copied.any())))
        return finish(inputs, *args)

    with (
        following(llm, chain(llm, **{"copy": True} | plan)),
        mock.patch.object(drafting, "finish", record),
        mock.patch.object(drafting, "config", drafting.config._replace(follow_noise=False)),
        mock.patch.object(scheduler(llm), "max_num_active_reqs", 1),
        mock.patch.object(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", True, create=True),
    ):
        for name, prompt, salt, n in requests:
            params = greedy(max_tokens=5, n=n, temperature=1e-2 * (n > 1), logprobs=None)
            given = {"type": "token", "prompt_token_ids": prompt, "cache_salt": salt}
            core.add_request(name, given, params)
        while core.has_unfinished_requests():
            core.step()
    return list(found.values())


@engine
def test_only_the_samples_of_one_request_share_by_default(llm):
    first, sibling, *strangers = first_drafts(
        llm,
        ("parent", PROMPT, "salt", 2),
        ("plain", PROMPT, "salt", 1),
        ("2_other", PROMPT, "salt", 1),
        ("3_parent", PROMPT, "pepper", 1),
    )
    assert sibling[0] != first[0] and sibling[1] and not first[1] and strangers == [first] * 3


@engine
def test_sharing_stops_at_the_salt(llm):
    with mock.patch.object(scheduler(llm).scopes, "share", True):
        salts = enumerate(["a", "a", "b"])
        first, same, other = first_drafts(llm, *((f"r{i}", PROMPT, salt, 1) for i, salt in salts))
    assert same[0] != first[0] and same[1] and not first[1] and other == first


@pytest.mark.slow
@pytest.mark.gpu
@forked
def test_samples_copy_from_each_other_beside_a_drafter():
    llm = launch("qwen3", "dspark", graphs=False, lean=False)
    first, sibling, stranger = first_drafts(llm, ("a", PROMPT, None, 2), ("b", PROMPT, None, 1))
    assert sibling[1] and not first[1] and not stranger[1]
    with following(llm, richest(llm)) as steps:
        outputs = generate(llm, prompts(9), n=3, temperature=1, seed=0)
    assert_matches_transformers(outputs, greedy=False)
    assert accepted(steps)


def hints_keep_to_their_scope(llm):
    """With no copying, so that only the table can tell a sibling from a stranger."""
    asked = ("a", PROMPT, None, 2), ("b", PROMPT, None, 1)
    first, sibling, stranger = first_drafts(llm, *asked, copy=False, successors=True)
    assert sibling[0] != first[0]
    assert stranger[0] == pytest.approx(first[0], abs=0 if EMULATED else 100)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["dspark", "dflash", "eagle3"])
@forked
def test_hints_beside_each_family_of_drafter(family, plain):
    mock.patch("vllm_dflash.spec_decode.chunks.MOST_ROWS", 16).start()
    model = drafter(family, draft_vocab_size=96) if family == "eagle3" else family
    llm = launch("qwen3", model, spec={"num_speculative_tokens": 3}, lean=False, **GRAMMARS)
    run_checks(llm, hints_keep_to_their_scope, (hints.any_plan_is_exact, plain))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["auto", "fixed"])
@forked
def test_policies_take_hints_when_asked(policy):
    llm = launch("qwen3", "dspark", options={"policy": policy, "successors": True})
    with watch(llm) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=10))
    assert accepted(steps, lambda step: step.plan.successors and not step.missed_graph)
    assert table_of(worker(llm)).keys.any()


@pytest.mark.slow
@forked
def test_the_option_turns_hints_off():
    llm = launch("qwen3", "dspark", options={"successors": False}, graphs=False)
    with following(llm, chain(llm, successors=True)):
        assert_matches_transformers(generate(llm, prompts(4), max_tokens=6))
    drafting = worker(llm).model_runner.parts.drafting
    assert drafting.successors is None and not drafting.batch.successors


@pytest.mark.slow
@pytest.mark.gpu
@forked
def test_every_feature_beside_successors(plain):
    mock.patch("vllm_dflash.spec_decode.chunks.MOST_ROWS", 16).start()
    run_checks(
        launch("qwen3", options=TREES, **GRAMMARS),
        traffic.change_plans,
        traffic.reach_max_model_len,
        (traffic.steered_trees, plain),
        (traffic.mixed_features, plain),
        (traffic.preempt, plain),
        (traffic.churn, plain, 1, 6),
    )


@pytest.mark.slow
@forked
def test_successors_follow_an_adapter():
    from vllm.lora.request import LoRARequest

    lora = dict(enable_lora=True, enable_lora_embedding_modules=True, max_lora_rank=8)
    llm = launch("qwen3", **lora)
    adapter = LoRARequest("one", 1, str(models.adapter(1)))
    with following(llm, richest(llm)) as steps:
        outputs = llm.generate({"prompt_token_ids": PROMPT}, greedy(), lora_request=adapter)
    assert_matches_transformers(outputs, models.merged(1))
    assert accepted(steps)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["fixed", "ema"])
@forked
def test_other_policies_take_successors_when_asked(policy):
    llm = launch("llama", options={"policy": policy, "successors": True, "share": True})
    assert warm(llm).depth == 7 and scheduler(llm).scopes.share
    with watch(llm) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=10), "llama")
    assert accepted(steps, lambda step: step.plan.depth and not step.missed_graph)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", "delta net"])
@forked
def test_a_hybrid_takes_trees_with_no_drafter(family):
    model = "lfm2" if family == "lfm2" else hybrids.qwen3_5()
    llm = launch(model, options={"find_drafter": False, "tree": 7}, graphs=False)
    with following(llm, chain(llm, width=8, tree=True)) as steps:
        assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=12), model)
    assert accepted(steps)


@pytest.mark.slow
@forked
def test_two_ranks_keep_one_table():
    model = target(num_key_value_heads=2)
    options = {"policy": "fixed", "successors": True, "tree": 7}
    llm = launch(model, options=options, tensor_parallel_size=2)
    assert_matches_transformers(generate(llm, prompts(4, 9), max_tokens=10), model)
    first, second = llm.collective_rpc(lambda w: [part.tolist() for part in table_of(w)[:3]])
    assert first == second and any(first[2])
