"""The engines that `step_times.py` starts for one pair of configs."""

import argparse
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shrink
from step_engine import NOMINAL_CACHE, READ_TOKENS, Step

from vllm_dflash.bench.running.contenders import merge
from vllm_dflash.bench.workload.prompts import read_text
from vllm_dflash.checkpoints import read_drafter
from vllm_dflash.options import METHOD

STEPWISE_DRAFTS = 3  # what recipes give a drafter that has no block
COMPILE_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
RANDOM_WEIGHTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,  # a config comes with no image processor
    "additional_config": {"gdn_prefill_backend": "triton"},  # the other one is built at first use
}
SHARING_THE_CARD = {
    "kv_cache_memory_bytes": NOMINAL_CACHE,
    "gpu_memory_utilization": 0.01,  # vLLM wants this much free even with the size given
    "enable_extensible_kv_cache": False,
}


@dataclass
class Job:
    """One start of one engine."""

    pair: str
    measure: str
    engine: str
    arguments: dict[str, Any]  # of `LLM(...)`
    env: dict[str, str]
    steps: list[Step]  # with none, vLLM sizes the cache, so the engine needs the card to itself
    count: int
    profile: bool
    results: dict[str, Any] = field(default_factory=dict)
    retried: bool = False

    @property
    def name(self) -> str:
        return f"{self.pair}.{self.measure}.{self.engine}"


def jobs_of(name: str, pair: Path, args: argparse.Namespace, scratch: Path) -> list[Job]:
    folder = scratch / name
    spec = _write_configs(pair, folder, args)
    engines = args.engines or (["ours", "stock"] if spec else ["ours"])
    if not args.engines and (args.off or not spec or args.measure != ["steps"]):
        engines.append("plain")
    jobs = []
    for engine, own in (dict.fromkeys(engines, {}) | dict(args.variant)).items():
        kind = engine.partition("-")[0]
        if kind not in ("ours", "plain", "stock" if spec else "plain"):
            raise ValueError(f"{engine} must start with ours, plain or, given a drafter, stock")
        for measure in args.measure:
            steps = _steps(kind, spec, args) if measure == "steps" else []
            arguments = {"model": str(folder / "target"), **RANDOM_WEIGHTS}
            arguments |= _timed(kind, spec, steps, args) if steps else _as_served(kind, spec)
            if measure == "cold":
                arguments |= SHARING_THE_CARD
                steps = [Step(1, 1, args.contexts[0])]  # sizes a small cache, and is not timed
            arguments = merge(merge(arguments, args.engine_args), own)
            env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | arguments.pop("env", {})
            if "cold" in args.measure and measure != "steps":
                env |= {cache: str(folder / engine / cache) for cache in COMPILE_CACHES}
            jobs.append(Job(name, measure, engine, arguments, env, steps, args.steps, args.profile))
    return jobs


def _write_configs(pair: Path, out: Path, args: argparse.Namespace) -> dict[str, Any] | None:
    """Returns stock's `speculative_config`, or None if the pair has no drafter."""
    target = json.loads(read_text(pair / "target/config.json"))
    source = (args.drafter or pair / "drafter") / "config.json"
    drafter = json.loads(read_text(source)) if args.drafter or source.exists() else None
    if args.layers:
        shrink.keep_layers(target, drafter, args.layers)
    if args.experts:
        shrink.keep_experts(target, args.experts)
    if drafter:  # or vLLM would stop drafting at the length that it was trained on
        longest = shrink.text_of(target)["max_position_embeddings"]
        shrink.text_of(drafter)["max_position_embeddings"] = longest
    for part, config in {"target": target, "drafter": drafter}.items():
        if config:
            (out / part).mkdir(parents=True)
            (out / part / "config.json").write_text(json.dumps(config, indent=2))
    if drafter:
        found = read_drafter(str(out / "drafter"))
        drafts = args.drafts or found.drafts or STEPWISE_DRAFTS
        model = str(out / "drafter")
        return {"method": found.family, "model": model, "num_speculative_tokens": drafts}
    if "mtp" in re.split(r"[\W_]", pair.resolve().name.lower()):
        return {"method": "mtp", "num_speculative_tokens": args.drafts or STEPWISE_DRAFTS}
    return None


def _steps(kind: str, spec: dict[str, Any] | None, args: argparse.Namespace) -> list[Step]:
    rows = 1 + spec["num_speculative_tokens"] if spec and kind != "plain" else 1
    steps = [Step(clients, rows, context) for context in args.contexts for clients in args.clients]
    if args.off and spec and kind == "plain":  # only beside our step with drafting off
        steps = []
    if args.tree and spec and kind == "ours":
        steps += [Step(min(args.clients), 1 + args.tree, context) for context in args.contexts]
    if args.off and kind != "stock":
        steps.append(Step(args.off, 1, args.contexts[0]))
    return list(dict.fromkeys(steps))


def _as_served(kind: str, spec: dict[str, Any] | None) -> dict[str, Any]:
    """With no option and no memory flag, and the batch that `vllm serve` takes on a large card."""
    return {"speculative_config": _spec(kind, spec, {}), "max_num_batched_tokens": 8192}


def _timed(
    kind: str, spec: dict[str, Any] | None, steps: list[Step], args: argparse.Namespace
) -> dict[str, Any]:
    clients = sorted({step.clients for step in steps})
    tokens = sorted({*clients, *(step.clients * step.rows for step in steps)})
    ours: dict[str, Any] = {"speculator_options": {"policy": "fixed", "tree": args.tree or 0}}
    if spec:
        ours["num_speculative_tokens"] = spec["num_speculative_tokens"]
    return SHARING_THE_CARD | {
        "speculative_config": _spec(kind, spec, ours),
        "max_model_len": max(step.longest(args.steps) for step in steps),
        "max_num_seqs": clients[-1],
        "max_num_batched_tokens": max(512, 2 * tokens[-1], READ_TOKENS * clients[-1]),
        "enable_prefix_caching": False,
        # For a shorter start: graphs of the timed steps only, and kernels compile when first used.
        "compilation_config": {
            "prefill_cudagraph_capture_token_sizes": tokens,
            "decode_cudagraph_capture_request_sizes": clients,
        },
        "kernel_config": {"enable_jit_warmup": False},
    }


def _spec(kind: str, stock: dict[str, Any] | None, ours: dict[str, Any]) -> dict[str, Any] | None:
    if kind != "ours":
        return stock if kind == "stock" else None
    named = {"model": stock["model"]} if stock and "model" in stock else {}
    return {"method": METHOD} | named | ours
