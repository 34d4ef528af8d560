"""Experts and adapters have no kernel left to compile once the engine serves."""

import random

import pytest

from tests.support import EMULATED, assert_matches_transformers, forked, generate, prompts, start
from vllm_dflash.model_executor.worker.warm_up import adapter_sizes, expert_sizes, worth_running
from vllm_dflash.spec_decode.step.interfaces import Kernel, Shape

TUNED_AT = (256, 512, 1024, 1536, 2048, 3072, 4096)  # the batch sizes in vLLM's tuning files


def variant(tokens, experts, per_token):
    tile = min(TUNED_AT, key=lambda size: abs(size - tokens))
    routed = tokens * per_token
    return tile, routed % 16 == 0, (routed + experts * 63) % 16 == 0


@pytest.mark.parametrize("routing", [(8, 2), (16, 1), (32, 4), (60, 4), (128, 8), (512, 10)])
def test_warm_up_sizes_meet_every_variant(routing):
    rng = random.Random(0)
    for _ in range(8):
        captured, most = 8 * rng.randrange(32, 257), rng.choice([2048, 4096, 5000, 8192, 16384])
        sizes, served = expert_sizes(captured, most, *routing), range(captured + 1, most + 1)
        assert all(size in served for size in sizes) and len(sizes) < 45
        assert {variant(n, *routing) for n in sizes} == {variant(n, *routing) for n in served}


def test_every_size_runs_before_capture_and_every_kernel_at_each_doubling():
    sizes, both = (100, 96, 64, 48, 32), (True, False)
    shapes = [Shape(n, n, kernel, lora) for n in sizes for lora in both for kernel in Kernel]
    others = [(print, 96, True), (print,)]
    kept = list(worth_running([*((print, shape) for shape in shapes), *others]))
    assert kept[-2:] == others
    run = {shape for _, shape in kept[:-2]}
    assert run >= {shape for shape in shapes if shape.num_tokens in (100, 64, 32)}
    rest = [(shape.num_tokens, shape.lora) for shape in run if shape.num_tokens in (96, 48)]
    assert sorted(rest) == [(48, False), (48, True), (96, False), (96, True)]


def test_warm_up_sizes_meet_every_variant_of_the_adapters_kernels():
    from vllm.lora.ops.triton_ops.utils import get_lora_op_configs

    def variants(sizes):
        shrink = dict(op_type="shrink", max_loras=2, hidden_size=2560, rank=16, num_slices=1)
        return {(*get_lora_op_configs(batch=n, **shrink).values(), n % 16 == 0) for n in sizes}

    rng = random.Random(0)
    for _ in range(40):
        captured = rng.choice([8, 32, 120, 127, 128, 250, 2048])
        most = captured + rng.choice([0, 1, 15, 16, 200])
        sizes, served = adapter_sizes(captured, most), range(captured + 1, most + 1)
        assert all(size in served for size in sizes) and len(sizes) <= 4
        assert variants(sizes) == variants(served)


@pytest.mark.gpu
@pytest.mark.skipif(EMULATED, reason="the emulator compiles nothing")
@forked
def test_steps_beyond_the_graphs_compile_nothing():
    graphs = {"mode": 0, "prefill_cudagraph_capture_token_sizes": [16, 32]}
    sizes = dict(max_num_batched_tokens=256, compilation_config=graphs)
    llm = start("lfm2_moe", "dflash", **sizes)
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_moe_kernel

    compiled = fused_moe_kernel.device_caches[0][0]
    before = set(compiled)
    outputs = [generate(llm, prompts(n), max_tokens=2)[0] for n in range(33, 240, 7)]
    assert before and set(compiled) == before
    assert_matches_transformers(outputs, "lfm2_moe")
