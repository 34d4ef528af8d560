"""One engine of `step_times.py`. It runs in a process of its own, with vLLM's core inside it."""

import gc
import random
import statistics
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from vllm_dflash.bench.running.engine import serve
from vllm_dflash.options import METHOD

GIB = 2**30
NOMINAL_CACHE = 256 * GIB  # never allocated: vLLM lays out a cache of this size for us to read
READ_TOKENS = 4  # of each prompt; see `skip_prompts`
WARM_UP = 8
ROUNDS = 3
PROFILED_STEPS = 11
KERNELS_SHOWN = 32


class Step(NamedTuple):
    clients: int
    rows: int  # that each request verifies: its drafts and its last token
    context: int

    def __str__(self) -> str:
        return f"{self.clients}x{self.rows} at {self.context}"

    def longest(self, count: int) -> int:
        """A request's length in the end. Random weights may well accept every draft."""
        return self.context + (3 * WARM_UP + max(ROUNDS * count, PROFILED_STEPS)) * self.rows


def blocks_per_request(config: Any, cache: Any, tokens: int) -> int:
    blocks = 0
    for group in cache.kv_cache_groups:
        for_drafts = getattr(group.manager_config.params, "num_speculative_blocks", 0)
        most = group.max_allocated_blocks_per_request(config)
        blocks += min(-(-tokens // group.block_size) + for_drafts, most)
    return blocks


def dictate_plans(steps: list[Step]) -> Any:
    """Our policy would turn random drafts off, so every step gets `rows` rows a request."""
    from vllm_dflash.spec_decode import policy
    from vllm_dflash.spec_decode.policy.plan import Mode, Plan

    class Dictated(policy.FixedPolicy):
        rows = 1

        def mode_of(self, rows: int) -> Mode:
            deepest = self.limits.depth
            return Mode(min(rows - 1, deepest), tree=rows > deepest + 1)

        def modes(self, requests: int) -> list[Mode]:
            asked = [self.mode_of(step.rows) for step in steps if step.clients == requests]
            usable = [mode for mode in asked if self.limits.tree_nodes or not mode.tree]
            return [mode for mode in dict.fromkeys([*usable, Mode(self.depth)]) if mode.depth]

        def plan(self, load: Any) -> Plan:
            return self.fit(None, load)

        def fit(self, plan: Plan | None, load: Any) -> Plan:
            rows = 1 if load.prefill else min(self.rows, plan.width if plan else self.rows)
            depth, tree = self.mode_of(rows)
            return Plan(depth, rows, rows * len(load.requests), tree)

    policy.FixedPolicy = Dictated  # what "policy": "fixed" makes
    return Dictated


def skip_prompts(scheduler: Any) -> None:
    """Admit requests as if a connector had loaded nearly all of their prompts.

    Reading long prompts would take far longer than the steps that are timed.
    """
    add, allocate = scheduler.add_request, scheduler.kv_cache_manager.allocate_slots

    def add_as_loaded(request: Any) -> None:
        request.num_computed_tokens = max(request.num_prompt_tokens - READ_TOKENS, 0)
        add(request)

    def allocate_loaded(request: Any, *args: Any, **kwargs: Any) -> Any:
        if request in scheduler.running:
            return allocate(request, *args, **kwargs)
        loaded = kwargs["num_external_computed_tokens"] = request.num_computed_tokens
        request.num_computed_tokens = 0
        blocks = allocate(request, *args, **kwargs)
        request.num_computed_tokens = loaded
        return blocks

    scheduler.add_request = add_as_loaded
    scheduler.kv_cache_manager.allocate_slots = allocate_loaded


def fill_cache(caches: list[Any], recurrent: bool) -> None:
    """With bytes that make modest numbers in every format, or zeros where a state may lie."""
    import torch

    storages = {cache.untyped_storage().data_ptr(): cache for cache in caches}
    for cache in storages.values():
        raw = cache.new_empty(0, dtype=torch.uint8).set_(cache.untyped_storage())
        raw.zero_() if recurrent else raw.random_(0x3C, 0x40)


class StepEngine:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.waited = 0.0
        self.policy = None

    def start(self, arguments: dict[str, Any], steps: list[Step], count: int) -> dict[str, Any]:
        """With `steps`, it answers twice: see `_ask_for_cache`."""
        from vllm import LLM
        from vllm.platforms import current_platform

        self.steps = steps
        self.count = count
        spec = arguments.get("speculative_config") or {}
        self.ours = spec.get("method") == METHOD
        if spec.get("speculator_options", {}).get("policy") == "fixed":
            self.policy = dictate_plans(steps)
        if steps:
            self._ask_for_cache()
        began = time.monotonic()
        self.llm = LLM(**arguments)
        seconds = time.monotonic() - began - self.waited
        gc.freeze()  # a full collection over vLLM's modules would stall a timed round
        self.engine = self.llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.runner = self.engine.model_executor.driver_worker.worker.model_runner
        config = self.engine.vllm_config
        facts = {
            "gpu": current_platform.get_device_name(),
            "start_seconds": round(seconds, 1),
            "cache_tokens": config.cache_config.kv_cache_size_tokens,
            "max_model_len": config.model_config.max_model_len,
            "block_size": config.cache_config.block_size,
            "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
            "backends": sorted(
                {g.backend.get_name() for gs in self.runner.attn_groups for g in gs}
            ),
        }
        if self.ours:
            from vllm_dflash.model_executor import capabilities

            found = capabilities.loaded(self.runner, self.runner.settings)
            facts |= found.rows() | {"delegation": found.delegation}
        skip_prompts(self.scheduler)
        for step in filter(self._runs, steps):  # kernels compile while other engines start
            self._admit(step)
            self._dismiss(step)
        return facts

    def _ask_for_cache(self) -> None:
        """Once the model is compiled, say how much cache the steps need, and wait to be given it.

        So many engines can load and compile together, though their caches would not all fit.
        """
        from vllm.v1.engine import core

        plan = core.plan_kv_cache

        def when_granted(config: Any, layers: Any, _: Any, groups: Any) -> Any:
            cache, _ = plan(config, layers, [NOMINAL_CACHE] * len(layers), groups)
            block_bytes = NOMINAL_CACHE / cache.num_blocks
            one = blocks_per_request(config, cache, config.model_config.max_model_len)
            # With fewer, vLLM would not start.
            least = max(one, config.scheduler_config.max_num_seqs * cache.has_mamba_layers)
            blocks = max(least, *(self._blocks(config, cache, step) for step in self.steps)) + 2
            held = {
                context: round(GIB / block_bytes / blocks_per_request(config, cache, context), 2)
                for context in sorted({step.context for step in self.steps})
            }
            asked = time.monotonic()
            need = {"cache_gib": blocks * block_bytes / GIB, "requests_per_gib": held}
            self.connection.send(("done", need))
            _, (gib,) = self.connection.recv()
            self.waited = time.monotonic() - asked
            config.cache_config.kv_cache_memory_bytes = int(gib * GIB)
            return plan(config, layers, [int(gib * GIB)] * len(layers), groups)

        core.plan_kv_cache = when_granted

    def _blocks(self, config: Any, cache: Any, step: Step) -> int:
        return step.clients * blocks_per_request(config, cache, step.longest(self.count))

    def _runs(self, step: Step) -> bool:
        return not self._obstacle(step)

    def _obstacle(self, step: Step) -> str | None:
        config = self.engine.vllm_config
        cache = self.scheduler.kv_cache_config
        if step.clients * blocks_per_request(config, cache, step.context) >= cache.num_blocks:
            return "its requests do not fit the card: lower --layers or --contexts"
        if self.policy:
            limits = self.runner.limits
            if step.rows > limits.depth + 1 and not limits.tree_nodes:
                return "this engine has no trees"
        return None

    def measure(self, step: Step) -> dict[str, Any]:
        if problem := self._obstacle(step):
            return {"problem": problem}
        requests = self._admit(step)
        if self.ours:
            self.llm.collective_rpc("speculation_summary")  # forget the steps so far
        before = sum(request.num_tokens for request in requests)
        # A recurrent layer does extra work every few steps, so a round counts by its mean.
        rounds = [round(self._run(self.count), 3) for _ in range(ROUNDS)]
        tokens = sum(request.num_tokens for request in requests) - before
        found: dict[str, Any] = {"ms": statistics.median(rounds), "rounds": rounds}
        found["tokens_a_step"] = round(tokens / (step.clients * ROUNDS * self.count), 2)
        found |= self._account(step) if self.ours else self._stock_graph(step)
        if len(self.scheduler.running) < step.clients or any(r.num_preemptions for r in requests):
            found |= {"ms": None, "problem": "some requests did not run throughout"}
        self._dismiss(step)
        return found

    def profile(self, step: Step) -> dict[str, Any]:
        """Only after the last timing, since the profiler leaves launches slower."""
        from torch.autograd import DeviceType
        from torch.profiler import ProfilerActivity, profile

        if not self._runs(step):
            return {}
        self._admit(step)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            self._run(PROFILED_STEPS)
        self._dismiss(step)
        times: Counter[str] = Counter()
        for event in trace.profiler.kineto_results.events():  # far quicker than `key_averages`
            if event.device_type() == DeviceType.CUDA:
                times[event.name()[:60]] += event.duration_ns() / 1000 / PROFILED_STEPS
        shown = {name: round(us, 1) for name, us in times.most_common(KERNELS_SHOWN)}
        return {"kernel_ms": round(sum(times.values()) / 1000, 3), "kernel_us": shown}

    def _account(self, step: Step) -> dict[str, Any]:
        summary = self.llm.collective_rpc("speculation_summary")[0]
        kinds = {"captured" if plan["captured"] else "fallback" for plan in summary["plans"]}
        found = {"took": " and ".join(sorted(kinds)), "plans": summary["plans"]}
        if summary["missed_graph"] or any(plan["prefill"] for plan in summary["plans"]):
            found["problem"] = "some steps missed a graph or read a prompt"
        elif list(summary["widths"]) != [step.rows]:
            found["problem"] = f"requests verified these rows: {summary['widths']}"
        return found

    def _stock_graph(self, step: Step) -> dict[str, Any]:
        """Without a graph of its whole step, vLLM runs piecewise or eagerly, and slower."""
        sizes = {graph.num_tokens for graph in self.runner.cudagraph_manager.graphs}
        return {"took": "full graph" if step.clients * step.rows in sizes else "no full graph"}

    def _admit(self, step: Step) -> list[Any]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        model = self.engine.model_config
        fill_cache(self.runner.kv_caches, model.is_hybrid)
        if self.policy:
            self.policy.rows = step.rows
        rng = random.Random(0)
        params = SamplingParams(
            temperature=0,
            max_tokens=model.max_model_len - step.context,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        ordinary = range(model.get_vocab_size() // 4, model.get_vocab_size() // 2)
        for index in range(step.clients):
            prompt = {"prompt_token_ids": rng.choices(ordinary, k=step.context)}
            self.engine.add_request(str(index), prompt, params)
        self._run(2 * WARM_UP)
        return list(self.scheduler.running)

    def _dismiss(self, step: Step) -> None:
        self.engine.abort_request([str(index) for index in range(step.clients)])
        self._run(2)  # the steps in flight

    def _run(self, count: int) -> float:
        """Milliseconds a step. One is in flight at the start and at the end, so those cancel."""
        self.connection.send(("alive", None))
        began = time.perf_counter()
        for _ in range(count):
            self.engine.step()
        return (time.perf_counter() - began) / count * 1e3


if __name__ == "__main__":
    serve(int(sys.argv[1]), StepEngine)
