"""Sleep, and new weights for the target and the drafter, under graphs captured before either."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.engines import launch
from tests.engine.steps import assert_speculated, chain, following, richest
from tests.support import (
    EMULATED,
    assert_matches_transformers,
    drafter,
    forked,
    generate,
    prompts,
    target,
    worker,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[2] / "examples/rl.py"


class Spoiler:
    """The emulator cannot give memory back, so this ruins the weights that vLLM would discard."""

    def __init__(self, runner):
        self.models = runner.get_model(), runner.get_draft_model()

    def suspend(self, discardable):
        for model in self.models:
            for parameter in model.parameters():
                if parameter.untyped_storage().data_ptr() in discardable:
                    parameter.data.zero_()

    def resume(self, tags):
        pass


def calibration(llm):
    return worker(llm).model_runner.parts.drafting.calibration


def answers(llm, model, plan):
    """Exact, with drafts, and wholly on graphs. Returns the steps."""
    with following(llm, plan) as steps:
        assert_matches_transformers(generate(llm, prompts(3, 9), max_tokens=12), model)
    assert all(step.captured and not step.missed_graph for step in steps)
    assert calibration(llm).tries.any()
    return steps


@forked
@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
def test_the_drafter_outlives_a_deep_sleep_and_the_target_wakes_with_new_weights(kind):
    llm = launch("qwen3", kind, enable_sleep_mode=not EMULATED)
    runner = worker(llm).model_runner
    if EMULATED:
        worker(llm)._sleep_mode_backend = Spoiler(runner)
    answers(llm, "qwen3", richest(llm))
    borrowed = set(runner.get_model().parameters())
    own = [each for each in runner.get_draft_model().parameters() if each not in borrowed]
    before, trained = [each.clone() for each in own], target(seed=1)

    runpy.run_path(str(EXAMPLE))["update"](llm, str(trained))

    assert own and all(map(torch.equal, own, before))
    assert not calibration(llm).tries.any()
    assert_speculated(answers(llm, trained, richest(llm)))


@forked
@pytest.mark.parametrize("kind, config", [("dspark", {}), ("eagle3", {"draft_vocab_size": 32})])
def test_an_updated_drafter_drafts_as_it_would_have_from_the_start(kind, config):
    pytest.importorskip("vllm.distributed.weight_transfer.inproc_engine")  # not in vLLM 0.35
    first = drafter(kind, **config)
    llm = launch("qwen3", first, weight_transfer_config={"backend": "inproc"})
    llm.init_weight_transfer_engine({"init_info": {}})
    runner = worker(llm).model_runner

    def update(weights):
        llm.start_draft_weight_update()
        on_device = [(name, tensor.to(runner.device)) for name, tensor in weights.items()]
        llm.update_weights({"update_info": {"weights": on_device}})
        llm.finish_weight_update()
        assert not calibration(llm).tries.any()

    def accepted():
        counts = [step.accepted for step in answers(llm, "qwen3", chain(llm))]
        generate(llm, prompts(2), max_tokens=1)  # finishes any step that was left in flight
        return counts

    original = accepted()
    other = load_file(drafter(kind, seed=1, **config) / "model.safetensors")
    if "d2t" in other:
        other["d2t"] = torch.zeros_like(other["d2t"])
    update(other)
    if "d2t" in other:
        to_draft = runner.parts.drafting.sources[0].to_draft
        assert to_draft[:32].tolist() == list(range(32))
    assert accepted() != original
    update(load_file(first / "model.safetensors"))
    assert accepted() == original
