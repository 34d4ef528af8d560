"""Two engines serve one model and share any experts, while each follows its own plans."""

import asyncio
import multiprocessing

import pytest

from tests.support import assert_matches_transformers, drafter, forked, greedy, prompts, tiny
from tests.support.engines import DEFAULTS, OURS
from tests.support.plans import RandomPolicy

STALL_S = 120


def write_experts(path, kind):
    """GLM-4.5's layout: one layer more than transformers reads, which is the MTP drafter."""
    experts = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    layers = dict(num_hidden_layers=3, first_k_dense_replace=1, head_dim=tiny.HEAD)
    tiny.write_target(path, "glm4_moe", **experts, **layers)
    shapes = {name: (tiny.WIDTH,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj"] = (tiny.WIDTH, 2 * tiny.WIDTH)
    layer = {f"model.layers.2.{name}": shape for name, shape in shapes.items()}
    tiny.add_weights(path, tiny.drawn(kind, layer))
    tiny.change_config(path, num_hidden_layers=2, num_nextn_predict_layers=1)


def counted(name):
    """By engine."""
    from vllm.v1.metrics.reader import get_metrics_snapshot

    return {m.labels["engine"]: m.value for m in get_metrics_snapshot() if m.name == f"vllm:{name}"}


async def serve(target, spec, **engine_args):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    from vllm_dflash.model_executor import scheduler
    from vllm_dflash.switch import speculation_async

    def random_policy(options, limits, real=scheduler.make_policy):
        return RandomPolicy(real(options, limits), limits, multiprocessing.current_process().name)

    scheduler.make_policy = random_policy  # the engines are forked from this process
    sizes = dict(max_num_seqs=2, max_num_batched_tokens=32, data_parallel_size=2)
    args = AsyncEngineArgs(str(target), speculative_config=spec, **DEFAULTS | sizes | engine_args)
    engine = AsyncLLM.from_engine_args(args)

    async def ask(rank, length, max_tokens):
        params = greedy(max_tokens=max_tokens)
        prompt = {"prompt_token_ids": prompts(length, seed=length)[0]}
        answers = engine.generate(prompt, params, str(length), data_parallel_rank=rank)
        return [answer async for answer in answers][-1]

    try:
        async with asyncio.timeout(STALL_S):
            outputs = [await ask(0, 5, 6)]  # the other rank idles from the very first step
            outputs += await asyncio.gather(ask(0, 3, 14), ask(0, 9, 5), ask(1, 40, 20))
            assert await speculation_async(engine, False) == [False, False]
            before = counted("spec_decode_num_drafts")
            outputs += await asyncio.gather(ask(0, 4, 4), ask(1, 6, 4))
            assert counted("spec_decode_num_drafts") == before
            assert await speculation_async(engine, True) == [True, True]
        return outputs, engine.vllm_config
    finally:
        engine.shutdown()


@forked
@pytest.mark.parametrize("case", ["dense", "sliced experts", "whole experts", "experts draft"])
def test_ranks_with_different_plans_an_idle_rank_and_the_switch(case):
    from vllm_dflash.settings import settings_of

    spec = {"method": OURS, "num_speculative_tokens": 2}
    if experts_draft := case == "experts draft":
        target = tiny.written(write_experts, "experts", {})
    else:
        sparse = dict(kind="qwen3_moe", head_dim=tiny.HEAD, **tiny.EXPERTS)
        target = tiny.target() if case == "dense" else tiny.target(**sparse)
        spec["model"] = str(drafter("dspark"))
    whole = case == "whole experts"
    outputs, config = asyncio.run(serve(target, spec, enable_expert_parallel=whole))

    assert settings_of(config).delegated == experts_draft
    assert_matches_transformers(outputs, target)
    accepted = counted("spec_decode_num_accepted_tokens")
    assert accepted["0"] > 0 and accepted["1"] > 0
