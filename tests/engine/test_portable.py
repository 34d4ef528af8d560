"""The captured step on a back end that captures only uniform batches, as FlashAttention 2 does."""

import os
from unittest import mock

import pytest

from tests.engine import models, traffic
from tests.engine.engines import launch
from tests.engine.steps import accepted, chain, following, richest
from tests.hybrids.models import gated_delta_net
from tests.support import (
    ON_FALLBACK,
    assert_matches_transformers,
    forked,
    generate,
    greedy,
    prompts,
    worker,
)

TARGETS = {
    "qwen3": lambda: "qwen3",
    "sliding window": models.mistral,
    "lfm2": lambda: "lfm2",
    "gated delta net": gated_delta_net,
}


def launch_portable(*args, **kwargs):
    """The back end says that it takes only uniform batches, and refuses to capture any other."""
    import torch
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends import triton_attn

    def attend(real=triton_attn.unified_attention, **call):
        if torch.cuda.is_current_stream_capturing():
            assert len(call["q"]) == call["max_seqlen_q"] * len(call["seqused_k"])
        real(**call)

    os.environ["VLLM_DFLASH_PORTABLE"] = "1"
    limited = mock.Mock(return_value=AttentionCGSupport.UNIFORM_BATCH)
    builder = triton_attn.TritonAttentionMetadataBuilder
    with (
        mock.patch.object(builder, "get_cudagraph_support", limited),
        mock.patch.object(triton_attn, "unified_attention", attend),
    ):
        return launch(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TARGETS)
@forked
def test_trees_chains_and_prompts_with_our_kernel_alone(kind):
    from vllm_dflash import emulator
    from vllm_dflash.model_executor import target
    from vllm_dflash.spec_decode.step.interfaces import Kernel

    emulator.install()
    target.SHORT_CONTEXT = 16  # so that both tilings run
    model = TARGETS[kind]()
    llm = launch_portable(model, "dspark", options={"policy": "fixed", "tree": 11})
    kernels = {shape.kernel for shape in worker(llm).model_runner.target.shapes()}
    assert kernels == {Kernel.SHORT, Kernel.LONG}

    with following(llm, richest(llm), chain(llm)) as steps:
        assert_matches_transformers(generate(llm, prompts(1, 9, 30), max_tokens=14), model)
    assert all(step.captured and not step.missed_graph for step in steps)
    assert accepted(steps, lambda step: step.plan.tree)
    assert accepted(steps, lambda step: not step.plan.tree)

    # A request goes to the fallback and back, and the fallback has graphs of its own.
    asked = [greedy(max_tokens=20), greedy(max_tokens=8, **ON_FALLBACK)]
    with following(llm, chain(llm)) as steps:
        assert_matches_transformers(generate(llm, prompts(5, 7), asked), model)
    assert {step.captured for step in steps} == {False, True}
    assert not any(step.missed_graph for step in steps if not step.prefill)
    if kind == "qwen3":
        traffic.change_plans(llm, model, (1, 13, 70), 12)
