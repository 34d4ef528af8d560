"""A target with latent attention, DeepSeek-V3's, on the fallback."""

from unittest import mock

import pytest

from tests.config.layouts import inspect_models_in_process
from tests.support import (
    EMULATED,
    assert_matches_transformers,
    forked,
    generate,
    prompts,
    scheduler,
    speculation,
    start,
    tiny,
    worker,
)
from tests.support.plans import randomize
from vllm_dflash.spec_decode.policy.fixed import FixedPolicy

LAYERS, LENGTH = 2, 128
# The published head sizes, which the back ends insist on, and one rank's share of the heads.
LATENT = dict(
    num_hidden_layers=LAYERS,
    num_attention_heads=16,
    num_key_value_heads=16,
    q_lora_rank=64,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    first_k_dense_replace=LAYERS + 1,  # no experts, in the MTP layer either
    num_nextn_predict_layers=1,
)


def write_deepseek(path, kind):
    """The MTP layer is stored as one more layer of the target, with tables of its own."""
    from safetensors.torch import load_file

    tiny.write_target(path, kind, **LATENT)
    weights, width = load_file(path / "model.safetensors"), tiny.WIDTH
    first, layer = "model.layers.0.", f"model.layers.{LAYERS}."
    shapes = {
        name.removeprefix(first).removesuffix(".weight"): weight.shape
        for name, weight in weights.items()
        if name.startswith(first)
    }
    shapes |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,))
    own = tiny.drawn(kind, shapes | {"eh_proj": (width, 2 * width)})
    own["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    own["shared_head.head.weight"] = weights["lm_head.weight"].clone()
    tiny.add_weights(path, {layer + name: weight for name, weight in own.items()})


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("proposer", ["mtp", "copying"])
@forked
def test_chains_of_any_width_match_transformers(proposer):
    inspect_models_in_process()
    if EMULATED:
        from tests.hybrids import latent_ops

        latent_ops.install()
    target = tiny.written(write_deepseek, "deepseek_v3", {})
    llm = start(
        target,
        options={"find_drafter": proposer == "mtp"},
        attention_backend="TRITON_MLA" if EMULATED else None,
        block_size=16,
        enable_prefix_caching=True,
        max_num_batched_tokens=64,
        max_model_len=LENGTH,
    )
    settings = worker(llm).model_runner.settings
    assert settings.delegated == (proposer == "mtp") == (settings.drafter is not None)

    inputs = prompts(1, 13, 70)  # the last is read in chunks
    assert_matches_transformers(generate(llm, inputs, max_tokens=12), target)
    limits = scheduler(llm).limits
    # Two of these run out of room for drafts, which must not harm the others.
    ragged = prompts(2, 3, LENGTH - 13, LENGTH - 10, seed=1)
    with mock.patch.object(scheduler(llm), "speculation", FixedPolicy(limits, None, None)):
        assert_matches_transformers(generate(llm, ragged, max_tokens=40), target)
    policy, before = randomize(llm), speculation(llm)
    outputs = generate(llm, inputs, max_tokens=24)
    assert_matches_transformers(outputs, target)
    assert outputs[-1].num_cached_tokens
    after = speculation(llm)
    assert 0 < after.accepted - before.accepted < after.drafted - before.drafted
    assert len({step.plan.width for step in policy.outcomes}) > 2
    summary = worker(llm).speculation_summary()
    assert summary["captured"] == 0 and any(not plan["missed_graph"] for plan in summary["plans"])
