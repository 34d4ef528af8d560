"""Tiny random models, real engines in child processes, and transformers as the reference.

An engine patches its process and never gives everything back, so each runs in a child. Failures,
skips and output surface in pytest as usual.

    @forked                                   # this body has a process to itself
    def test_greedy():
        llm = start("qwen3", "dspark", options={"policy": "fixed"}, enforce_eager=True)
        assert_matches_transformers(generate(llm), "qwen3")

    engine = shared_engine("lfm2", "dflash")  # starts once, for all the tests that it decorates

    @engine
    @pytest.mark.parametrize("length", [1, 40])
    def test_lengths(llm, length):            # `llm` comes first; the rest must pickle
        assert_matches_transformers(generate(llm, prompts(length)), "lfm2")
        assert speculation(llm).accepted > 0

Models. A name stands for its default tiny model, and a path for itself. `target(kind, **config)`
and `drafter(kind, **config)` write a variant, once per session, and return its path. Targets are
qwen3, llama, lfm2 and lfm2_moe; drafters are dspark, dflash and eagle3, and fit every target.
Targets have a tokenizer (printable ASCII, a chat template), in which the favoured tokens are "a"
and "b"; under a JSON schema they pad with spaces for ever, unless the engine has xgrammar's
`disable_any_whitespace`. Do not edit these folders: `tiny.write_target` and `tiny.write_drafter`
write your own.

Engines. `start` runs our method; `method="dspark"` runs stock's and `method=None` plain decoding.
The engine core lives in the test's process, so patches apply to it, and `worker(llm)` and
`scheduler(llm)` return the live objects.

Devices. Without a GPU, or with VLLM_DFLASH_EMULATE=1, everything runs on the emulator and is exact
in float32. Otherwise the tests marked `gpu` run on the GPU in bfloat16 and the rest are skipped;
`pytest -m gpu -n 6` starts engines side by side. `EMULATED` says which. A kernel test needs no
child process: it takes the `device` fixture.
"""

from tests.support.engines import (
    EMULATED,
    ON_FALLBACK,
    finish_with_a_preemption,
    generate,
    greedy,
    prompts,
    scheduler,
    shared_engine,
    speculation,
    start,
    worker,
)
from tests.support.processes import forked
from tests.support.reference import answer_logprobs, assert_matches_transformers, reference_logprobs
from tests.support.tiny import drafter, target

__all__ = [
    "EMULATED",
    "ON_FALLBACK",
    "answer_logprobs",
    "assert_matches_transformers",
    "drafter",
    "finish_with_a_preemption",
    "forked",
    "generate",
    "greedy",
    "prompts",
    "reference_logprobs",
    "scheduler",
    "shared_engine",
    "speculation",
    "start",
    "target",
    "worker",
]
