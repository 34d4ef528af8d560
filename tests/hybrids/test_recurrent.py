"""Other hybrids change width from step to step, on vLLM's own rollback."""

import pytest

from tests.hybrids import models
from tests.hybrids.traffic import SMALL, change_plans
from tests.support import forked, start, worker


@pytest.mark.parametrize("model", ["gated_delta_net", "mamba2"])
@forked
def test_each_width_replays_a_graph(model):
    target = getattr(models, model)()
    llm = start(target, "dflash", options={"widths": [1, 2, 4], "copy": False}, **SMALL)
    change_plans(llm, target, lengths=(1, 13, 55))
    summary = worker(llm).speculation_summary()
    assert set(summary["widths"]) == {1, 2, 4}
    assert not any(plan["missed_graph"] and not plan["prefill"] for plan in summary["plans"])
