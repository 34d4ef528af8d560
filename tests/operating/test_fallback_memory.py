"""The fallback's logits take one block of memory, however its steps grow."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engine.engines import launch
from tests.latent import models, test_dense
from tests.support import EMULATED, assert_matches_transformers, forked, generate, prompts, worker
from vllm_dflash.model_executor.worker.fallback.memory import LogitsBlock

VOCABULARY, REQUESTS, DRAFTS = 151_936, 128, 15 * 64
MOST_ROWS = 16 * 64 + 64  # the other requests read prompts


def block(device="cpu"):
    scheduler = SimpleNamespace(max_num_seqs=REQUESTS, max_num_batched_tokens=8192)
    model = SimpleNamespace(get_vocab_size=lambda: VOCABULARY, head_dtype=torch.bfloat16)
    config = SimpleNamespace(scheduler_config=scheduler, model_config=model)
    return LogitsBlock(config, DRAFTS, torch.device(device))


@pytest.mark.parametrize(
    ("steps", "free_gib", "made"),
    [([1, REQUESTS], 8, 0), ([5, 200, 900, 300], 8, 1), ([200, 900], 1, 0)],
    ids=["no step needs it", "once", "memory is short"],
)
def test_the_block_is_made_only_where_it_helps(steps, free_gib, made):
    memory = mock.patch("torch.accelerator.get_memory_info", return_value=(free_gib << 30, 0))
    logits = block()
    with memory, mock.patch("torch.empty") as empty:
        for rows in steps:
            logits.expect(rows)
    assert [call.args[0] for call in empty.call_args_list] == [MOST_ROWS * VOCABULARY * 6] * made


@pytest.mark.oldest_vllm
@forked
def test_start_up_counts_the_logits_that_serving_can_need_and_no_more():
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    graphs = {"prefill_cudagraph_capture_token_sizes": [20]}
    with mock.patch("vllm_dflash.spec_decode.policy.UNIFORM_TOKENS", 8):
        llm = launch(
            "qwen3", "dspark", graphs=False, compilation_config=graphs, max_num_batched_tokens=128
        )
    runner = worker(llm).model_runner
    assert runner.settings.max_draft_len == 15
    with mock.patch.object(runner.fallback, "sample", wraps=runner.fallback.sample) as sample:
        warmup_kernels(runner, worker(llm).execute_model, worker(llm).sample_tokens)
    warmed = max(len(call.args[1].logits_indices) for call in sample.call_args_list)
    assert warmed == runner.logits_block.rows == 4 + 20
    with mock.patch.object(runner.logits_block, "make") as make:
        runner.profile_run()
    last, aux = runner.parts.hidden_states
    make.assert_called_once_with(beside=128 * (last.shape[1] + aux.shape[1]) * last.itemsize)
    assert_matches_transformers(generate(llm, max_tokens=4), "qwen3")


def note_splits(builder_class, name, method):
    """Passes a builder off as FlashAttention's. Gives each pass's tokens and splits."""
    original, seen = getattr(builder_class, method), set()

    def build(self, *args, **kwargs):
        tokens = kwargs.get("num_decode_tokens") or args[1].num_actual_tokens
        seen.add((tokens, self.max_num_splits))
        return original(self, *args, **kwargs)

    setattr(builder_class, method, build)
    builder_class.max_num_splits = 32
    builder_class.__name__ = name
    mock.patch("vllm_dflash.model_executor.attention.splits.SPLIT_TOKENS", 64).start()
    return seen


VLLMS = pytest.param({"use_local_argmax_reduction": True}, marks=pytest.mark.slow)


@pytest.mark.parametrize("spec", [{}, VLLMS], ids=["our drafter", "vLLM's speculator"])
@forked
def test_no_pass_splits_its_attention_beyond_the_bound(spec):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder

    seen = note_splits(TritonAttentionMetadataBuilder, "FlashAttentionMetadataBuilder", "build")
    graphs = {"prefill_cudagraph_capture_token_sizes": [4, 16]}
    llm = launch("qwen3", "dspark", spec=spec, compilation_config=graphs)
    assert_matches_transformers(generate(llm, prompts(5, 24), max_tokens=4), "qwen3")
    assert any(tokens > 16 for tokens, _ in seen)  # too many for a graph
    assert all(splits == min(32, max(64 // tokens, 1)) for tokens, splits in seen)


@pytest.mark.slow
@forked
def test_latent_attention_splits_by_the_tokens_that_it_decodes():
    from vllm.v1.attention.backends.mla.triton_mla import TritonMLAMetadataBuilder

    seen = note_splits(TritonMLAMetadataBuilder, "FlashAttnMLAMetadataBuilder", "_build_decode")
    llm = test_dense.start(models.deepseek(), graphs=False, enable_trace_replay=True)
    generate(llm, prompts(5, 9, 24), max_tokens=4)
    assert min(splits for _, splits in seen) < 32
    assert all(splits == min(32, max(64 // tokens, 1)) for tokens, splits in seen)


@pytest.mark.gpu
@pytest.mark.skipif(EMULATED, reason="it is about torch's allocator for GPUs")
def test_growing_steps_add_no_memory():
    def growth(expect):
        torch.cuda.empty_cache()
        reserved = []
        for rows in [*sorted(random.Random(0).sample(range(200, MOST_ROWS), 6)), MOST_ROWS]:
            expect(rows)
            torch.empty(rows, VOCABULARY, dtype=torch.bfloat16, device="cuda").float()
            reserved.append(torch.cuda.memory_reserved())
        return reserved[-1] - reserved[0]

    assert growth(lambda rows: None) > 1 << 30
    assert growth(block("cuda").expect) == 0
