"""Traffic that takes a recurrent state through every change, checked against transformers."""

from itertools import pairwise

from tests.support import assert_matches_transformers, generate, prompts, scheduler, speculation
from tests.support.plans import randomize

# Few graphs, and steps too large for any of them, which run on vLLM's own kernels.
SMALL = dict(
    block_size=16,
    max_num_batched_tokens=64,
    compilation_config=dict(
        prefill_cudagraph_capture_token_sizes=[8, 40], decode_cudagraph_capture_request_sizes=[4]
    ),
)


def greedy(**changes):
    from vllm import SamplingParams

    return SamplingParams(
        **dict(temperature=0, max_tokens=16, logprobs=0, ignore_eos=True) | changes
    )


def change_plans(llm, target, seed=0, lengths=(1, 13, 30, 70), tokens=16):
    """Chunked prompts, then a random plan at every step. Returns the outputs and the steps."""
    policy, before = randomize(llm, seed), speculation(llm)
    # While the first request lives, its `min_tokens` keeps every step on vLLM's own.
    params = [greedy(max_tokens=6, min_tokens=2)] + [greedy(max_tokens=tokens)] * (len(lengths) - 1)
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
    """Take the free blocks away from requests that are decoding, until one is preempted."""
    engine, core = llm.llm_engine, scheduler(llm)
    pool, outputs = core.kv_cache_manager.block_pool, []
    for index, prompt in enumerate(prompts(10, 11, 12, seed=99)):
        engine.add_request(f"short-{index}", {"prompt_token_ids": prompt}, greedy(max_tokens=12))
    engine.step()
    requests, held = list(core.running), pool.get_new_blocks(pool.get_num_free_blocks())
    while engine.has_unfinished_requests():
        outputs += [output for output in engine.step() if output.finished]
        if held and any(request.num_preemptions for request in requests):
            pool.free_blocks(held)
            held = None
    assert held is None and len(outputs) == 3
    assert_matches_transformers(outputs, target)
