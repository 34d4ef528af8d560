"""Features that an engine must be started for, or that need more than one kind of step."""

import json

import pytest
import torch

from tests.engine.cases import GRAMMARS, params
from tests.engine.engines import launch
from tests.engine.steps import accepted, assert_speculated, chain, following, watch
from tests.support import (
    answer_logprobs,
    assert_matches_transformers,
    generate,
    prompts,
    shared_engine,
    target,
)

engine = shared_engine(
    launch,
    "qwen3",
    "dspark",
    graphs=False,
    enable_prompt_embeds=True,
    logprobs_mode="processed_logprobs",
    max_logprobs=-1,
    **GRAMMARS,
)


@engine
def test_auto_without_graphs(llm):
    with watch(llm) as steps:
        assert_matches_transformers(generate(llm, prompts(4), max_tokens=8, logprobs=None))
    assert all(step.captured for step in steps) and any(any(step.verified) for step in steps)


@engine
def test_prompt_embeddings(llm):
    from tests.support.reference import load

    (prompt,) = prompts(70, seed=1)
    embeds = load(target()).get_input_embeddings()(torch.tensor(prompt)).detach()
    with following(llm, chain(llm)) as steps:
        (output,) = llm.generate({"prompt_embeds": embeds}, params(logprobs=None), use_tqdm=False)
    output.prompt_token_ids = prompt
    assert_matches_transformers([output])
    assert [step.captured for step in steps] == [not step.prefill for step in steps]
    assert accepted(steps)


@engine
def test_processed_logprobs_of_the_whole_vocabulary(llm):
    (prompt,) = prompts(5, seed=2)
    with following(llm, chain(llm)) as steps:
        (output,) = generate(llm, [prompt], temperature=0.5, seed=0, logprobs=-1, max_tokens=8)
    assert_speculated(steps)
    answer = output.outputs[0]
    rows = answer_logprobs("qwen3", prompt, answer.token_ids)
    for got, want in zip(answer.logprobs, (rows / 0.5).log_softmax(-1).tolist(), strict=True):
        assert [got[token].logprob for token in sorted(got)] == pytest.approx(want, abs=1e-3)


@engine
def test_tool_call_that_starts_inside_a_draft(llm):
    """Text is free until the trigger, as under `tool_choice: auto`."""
    call = {"begin": "ab=", "schema": {"enum": [7]}, "end": ";"}
    tags = json.dumps({"type": "structural_tag", "structures": [call], "triggers": ["ab"]})
    asked, texts = params(grammar=dict(structural_tag=tags), max_tokens=12, logprobs=None), []
    for plan in chain(llm, depth=0, width=1), chain(llm):
        with following(llm, plan) as steps:
            texts.append([o.outputs[0].text for o in generate(llm, prompts(5, 9, seed=3), asked)])
    assert texts[0] == texts[1] and any("ab=7;" in text for text in texts[0])
    assert_speculated(steps)
