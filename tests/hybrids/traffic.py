"""Traffic that takes a recurrent state through every change, checked against transformers."""

from itertools import pairwise

from tests.support import (
    ON_FALLBACK,
    assert_matches_transformers,
    finish_with_a_preemption,
    generate,
    greedy,
    prompts,
    speculation,
)
from tests.support.plans import randomize

# Few graphs, and steps too large for any of them, which run on vLLM's own kernels.
SMALL = dict(
    block_size=16,
    max_num_batched_tokens=64,
    compilation_config=dict(
        prefill_cudagraph_capture_token_sizes=[8, 40], decode_cudagraph_capture_request_sizes=[4]
    ),
)


def change_plans(llm, target, seed=0, lengths=(1, 13, 30, 70), tokens=16):
    """Chunked prompts, then a random plan at every step. Returns the outputs and the steps."""
    policy, before = randomize(llm, seed), speculation(llm)
    # While the first request lives, every step takes the fallback.
    params = [greedy(max_tokens=6, **ON_FALLBACK)] + [greedy(max_tokens=tokens)] * (
        len(lengths) - 1
    )
    outputs = generate(llm, prompts(*lengths, seed=seed), params)
    assert_matches_transformers(outputs, target)
    after, steps = speculation(llm), policy.outcomes
    assert 0 < after.accepted - before.accepted < after.drafted - before.drafted
    assert any(any(a.accepted) and b.plan.width == 1 for a, b in pairwise(steps))
    assert any(a.plan.width == 1 and any(b.accepted) for a, b in pairwise(steps))
    return outputs, steps


def resume_from_cache(llm, target, outputs):
    """Start from states that decoding saved, then from those saved inside the prompts."""
    block = llm.llm_engine.vllm_config.cache_config.block_size
    asked = [o.prompt_token_ids for o in outputs if len(o.prompt_token_ids) > block + 1]
    answered = [o.prompt_token_ids + list(o.outputs[0].token_ids) + [20] for o in outputs]
    again = generate(llm, answered, max_tokens=3)
    assert_matches_transformers(again, target)
    pairs = zip(outputs, again, strict=True)
    assert any(new.num_cached_tokens > len(old.prompt_token_ids) for old, new in pairs)
    again = generate(llm, asked, max_tokens=2)
    assert_matches_transformers(again, target)
    assert all(output.num_cached_tokens for output in again)


def run_out_of_blocks(llm, target):
    for index, prompt in enumerate(prompts(10, 11, 12, seed=99)):
        inputs = {"prompt_token_ids": prompt}
        llm.llm_engine.add_request(f"short-{index}", inputs, greedy(max_tokens=12))
    outputs = finish_with_a_preemption(llm)
    assert len(outputs) == 3
    assert_matches_transformers(outputs.values(), target)
