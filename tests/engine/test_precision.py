"""With trees, our kernels are as near to float32 as plain decoding on vLLM's own step is."""

import pytest

from tests.engine import models
from tests.engine.engines import launch
from tests.engine.steps import accepted, following, richest
from tests.support import (
    EMULATED,
    ON_FALLBACK,
    answer_logprobs,
    drafter,
    forked,
    generate,
    prompts,
    target,
    worker,
)
from vllm_dflash.spec_decode.policy.plan import Plan

pytestmark = pytest.mark.gpu
gpu_only = pytest.mark.skipif(EMULATED, reason="the emulator has no kernels for this format")


def mean_error(llm, reference, **fields):
    inputs = prompts(*[14, 40] * (1 if EMULATED else 12), seed=6)
    errors = []
    for output in generate(llm, inputs, max_tokens=6 if EMULATED else 24, logprobs=8, **fields):
        answer = output.outputs[0]
        rows = answer_logprobs(reference, output.prompt_token_ids, answer.token_ids)
        for entries, row in zip(answer.logprobs, rows, strict=True):
            errors += [abs(entry.logprob - float(row[token])) for token, entry in entries.items()]
    return sum(errors) / len(errors)


def check_trees(model, helper, reference, **arguments):
    llm = launch(model, helper, options={"policy": "fixed", "tree": 11}, graphs=False, **arguments)
    with following(llm, Plan()):
        plain = mean_error(llm, reference, **ON_FALLBACK)
    with following(llm, richest(llm)) as steps:
        ours = mean_error(llm, reference)
    assert accepted(steps, lambda step: step.plan.tree and step.captured)
    assert ours <= 1.25 * plain + 1e-4
    return worker(llm).model_runner


@forked
def test_heads_of_96_in_the_target_and_80_in_the_drafter():
    wide = target("qwen3", head_dim=96)
    check_trees(wide, drafter("dspark", head_dim=80), wide)


@gpu_only
@forked
def test_an_fp8_cache_with_a_scale_for_each_head():
    runner = check_trees(models.scaled_by_head(), "dspark", models.two_heads())
    scales = runner.model.model.layers[0].self_attn.attn._k_scale.tolist()
    assert scales == pytest.approx(models.HEAD_SCALES)


@gpu_only
@forked
def test_an_fp8_target_with_an_unquantised_drafter():
    runner = check_trees("qwen3", "dspark", "qwen3", quantization="fp8")
    sizes = [
        model.model.layers[0].mlp.down_proj.weight.element_size()
        for model in (runner.model, runner.speculator.model)
    ]
    assert sizes == [1, 2]


@gpu_only
@forked
def test_a_bfloat16_drafter_beside_a_float16_target():
    runner = check_trees("qwen3", drafter("dspark", dtype="bfloat16"), "qwen3", dtype="float16")
    assert str(runner.speculator.model.model.fc.weight.dtype) == "torch.bfloat16"
