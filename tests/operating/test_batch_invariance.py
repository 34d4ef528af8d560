"""An operator who asks vLLM for batch invariance keeps vLLM's kernels in the target."""

import os

import pytest

from tests.support import assert_matches_transformers, forked, generate, speculation, start, worker


@pytest.mark.slow
@forked
def test_batch_invariance_verifies_chains_on_the_fallback():
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    options = {"policy": "fixed", "tree": 7}
    llm = start("qwen3", "dspark", options=options, enforce_eager=True)
    assert_matches_transformers(generate(llm, max_tokens=6), "qwen3")
    assert speculation(llm).accepted > 0
    plans = worker(llm).speculation_summary()["plans"]
    assert plans and not any(plan["captured"] or plan["tree"] for plan in plans)
