"""The first lines of a report."""

import json
import shlex

from vllm_dflash.bench.records import (
    Cell,
    Contender,
    Failure,
    Measurement,
    Results,
    Startup,
    Timing,
    Workload,
)
from vllm_dflash.bench.reporting.report import render

CELLS = [Cell((1,), 0, 1), Cell((32,), 0, 1)]
SPECS = {
    "plain": None,
    "stock": {"method": "dflash", "model": "it's"},
    "ngram": {"method": "ngram"},
    "server": {"method": "eagle3", "model": "other"},
    "ours": {"method": "dflash_adaptive", "model": "it's"},
}


def run(**speeds):
    contenders = []
    measurements = []
    for name, each in speeds.items():
        spec = SPECS[name]
        arguments = {"model": "t", "speculative_config": spec, "kv_cache_memory_bytes": 2**30}
        kind = name if name in ("plain", "ours") else "stock"
        contender = Contender(name, kind, (spec or {}).get("model", ""), arguments)
        contender.current = name == "server"
        contender.startup = Startup(1, 1000, total_gib=10)
        if name == "stock":
            contender.startup.drafter = "dflash, from it's"
        if name == "ours":
            contender.startup = Startup(1, 880, total_gib=12.5, drafter="dflash, from it's")
        contenders.append(contender)
        for cell, speed in zip(CELLS, each, strict=True):
            timing = Timing(1, speed, 1, 1000 / speed, 1, 20 + 2 * (name == "ours"), 1, 0, {})
            measurements.append(Measurement(name, cell, 0, timing))
    return Results(
        started="",
        command=[],
        gpu="H100",
        packages={},
        prompts="",
        workload=Workload(CELLS, 1, 1, 1, 1),
        contenders=contenders,
        measurements=measurements,
        ended="complete",
    )


def opening(results):
    return list(filter(None, render(results).partition("## t on")[0].splitlines()))


def test_it_gives_the_gains_the_latency_the_cost_and_the_setting():
    results = run(plain=(100, 1000), stock=(200, 1200), server=(160, 1500), ours=(400, 1800))
    *lines, setting = opening(results)
    assert lines == [
        "## Verdict: switch",
        "- Tokens/s over best stock (greedy): 2.00× at 1 client, 1.20× at 32.",
        "- Tokens/s over server (greedy): 2.50× at 1 client, 1.20× at 32.",
        "- Latency, beside server: 0.40× to 0.83× the time per token, and 1.10× the time to the "
        "first token.",
        "- Cache, beside server: a GiB holds 88% as many tokens, and 2.5 GiB less is left for it.",
        "- Drafter: dflash, from it's.",
        "The setting of ours:",
    ]
    assert json.loads(shlex.split(setting)[1]) == SPECS["ours"]
    assert "Drafter of stock, ours: dflash, from it's." in render(results)


def test_a_loss_or_a_failure_is_said_first():
    mixed = run(plain=(100, 1000), ours=(200, 900))
    assert opening(mixed)[0] == "## Verdict: switch, unless your usual load is 32 clients, greedy"
    assert "- Drafter: dflash, from it's. No stock contender ran it." in opening(mixed)
    first, *_, setting = opening(run(plain=(100, 1000), ngram=(200, 1100), ours=(204, 1000)))
    assert first == "## Verdict: do not switch, as ngram is about as fast or faster"
    assert "ngram" in setting
    mixed.contenders[-1].failure = Failure("", "")
    assert opening(mixed) == ["## Verdict: do not switch, as ours failed"]
    assert opening(run(plain=(1, 1), stock=(2, 2))) == []


def test_the_gain_over_plain_decoding_lists_only_the_loads_at_which_it_ran():
    results = run(plain=(100, 1000), stock=(200, 1200), ours=(400, 1800))
    del results.measurements[0]
    assert "- Tokens/s over plain (greedy): 1.80× at 32 clients." in opening(results)
