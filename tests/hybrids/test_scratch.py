"""What recurrent layers cost in memory, and that the limit on their rows changes no output."""

import json
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.config.layouts import inspect_models_in_process
from tests.hybrids import models
from tests.hybrids.test_delta_cache import plan
from tests.hybrids.test_delta_net import SIZES
from tests.support import (
    ON_FALLBACK,
    assert_matches_transformers,
    forked,
    generate,
    prompts,
    scheduler,
    start,
    tiny,
)
from tests.support.plans import randomize

GIB = 1 << 30
pytestmark = pytest.mark.slow


@forked
def test_steps_keep_to_the_rows_that_the_layers_have():
    """Requests past those rows, and steps padded past them, still get the right states."""
    from vllm_dflash.model_executor.models.hybrids.ssm import scratch
    from vllm_dflash.spec_decode.policy.plan import Plan

    scratch.num_rows = lambda config, affordable: 7
    unsized = dict(kv_cache_memory_bytes=None)  # as users start it
    llm = start(models.mamba2(), "dflash", options={"tree": 7}, **SIZES | unsized)
    policy = randomize(llm)
    assert scheduler(llm).limits.max_rows == 7
    for params, wanted in ({}, Plan(3, 8, tree=True)), (ON_FALLBACK, Plan(3, 4)):
        policy.outcomes.clear()
        with mock.patch.object(policy, "plan", lambda load, wanted=wanted: wanted):
            outputs = generate(llm, prompts(3, 4, 9, 5, seed=8), max_tokens=8, **params)
            outputs += generate(llm, prompts(3, 4, 9, seed=9), max_tokens=8, **params)
        assert_matches_transformers(outputs, models.mamba2())
        rows = [len(step.verified) + sum(step.verified) for step in policy.outcomes]
        assert 6 <= max(rows) <= 7 and any(any(step.accepted) for step in policy.outcomes)


@pytest.mark.parametrize("cache_gib, rows", [(2, 256), (17, 288), (60, 1024), (120, 2048)])
def test_scratch_takes_a_small_share_of_the_cache(device, cache_gib, rows):
    """At Qwen3.8-27B's shape."""
    import torch

    from vllm_dflash.model_executor.models.hybrids.ssm.scratch import make_scratch
    from vllm_dflash.spec_decode.kernels.recurrent.pages import Sizes

    config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=torch.bfloat16, max_model_len=32768),
        cache_config=SimpleNamespace(kv_cache_memory_bytes=cache_gib * GIB),
        scheduler_config=SimpleNamespace(max_num_seqs=1024, max_num_batched_tokens=8192),
        compilation_config=SimpleNamespace(prefill_cudagraph_capture_token_sizes=None),
        num_speculative_tokens=15,
    )
    scratch = make_scratch(config, Sizes(16, 48, 128, 128, 3, 11), 48, "meta")
    assert scratch.inputs.shape[1] == rows
    assert rows == 256 or sum(each.nbytes for each in scratch) <= 0.03 * cache_gib * GIB


@forked
def count_requests(out, spec, **flags):
    """Writes how many requests fit 10 GiB at Nemotron 3.5 Lightning's sizes, by vLLM's count."""
    import os

    from transformers import AutoConfig
    from vllm.platforms import current_platform
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    inspect_models_in_process()
    # No page depends on the other layers, or on the hidden size.
    config = tiny.TARGET | dict(hybrid_override_pattern="M" * 23 + "*" * 6, head_dim=128)
    config |= dict(num_key_value_heads=2, mamba_num_heads=64, max_position_embeddings=1 << 17)
    config |= dict(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*")
    AutoConfig.for_model(
        "nemotron_h", architectures=["NemotronHForCausalLM"], **config
    ).save_pretrained(out)
    arguments = dict(model=str(out), load_format="dummy", skip_tokenizer_init=True, **flags)
    arguments |= dict(dtype="bfloat16", kv_cache_memory_bytes=10 * GIB, speculative_config=spec)
    with current_platform.with_a_gpus_dtypes():
        engine, cache = plan(arguments | dict(max_num_seqs=4, max_num_batched_tokens=4096))
    (out / "fit.json").write_text(
        json.dumps(get_max_concurrency_for_kv_cache_config(engine, cache))
    )


def test_nemotrons_cache_holds_more_requests_than_under_stock(tmp_path):
    def requests(spec, **flags):
        count_requests(out=tmp_path, spec=spec, max_model_len=4096, **flags)
        return json.loads((tmp_path / "fit.json").read_text())

    stock = {"method": "mtp", "num_speculative_tokens": 3}
    ours = requests({"method": "dflash_adaptive", "model": str(tmp_path)})
    rivals = [requests(stock)]
    if not version("vllm").startswith("0.35"):
        rivals.append(requests(stock, use_replayssm=True))
    assert ours * (1 - 0.04) >= max(rivals)  # less the scratch
