"""One engine of `delta_net_shape.py`, in a process of its own."""

import gc
import os
import random
import re
import statistics
import time
import traceback
from collections import Counter

PROMPT = 128  # tokens: with the timed steps, a request stays within one block
# A page's log is written out every few steps, so a round's mean counts, not its median.
WARM_UP, ROUNDS, STEPS = 8, 3, 66
PROFILED_STEPS, KERNELS_SHOWN = 11, 24


def serve(pipe, log, arguments: dict, late: bool) -> None:
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that this process runs the steps
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    try:
        if late:
            wait_before_the_cache(pipe)
        engine = Engine(arguments)
        pipe.send(engine.facts())
        while True:
            pipe.send(engine.measure(*pipe.recv()))
    except Exception as error:
        traceback.print_exc()
        reason = re.sub(r"\S*/\S+", "PATH", f"{type(error).__name__}: {error}")
        pipe.send({"error": reason[:300]})


def wait_before_the_cache(pipe) -> None:
    from vllm.v1.executor.abstract import Executor

    allocate = Executor.initialize_from_config

    def when_told(*args, **kwargs):
        pipe.send({})
        pipe.recv()
        return allocate(*args, **kwargs)

    Executor.initialize_from_config = when_told


def dictate_plans() -> type:
    """Our policy would turn random drafts off, so every step gets `rows` rows a request."""
    from vllm_dflash.model_executor import runner, scheduler
    from vllm_dflash.spec_decode.policy.fixed import FixedPolicy
    from vllm_dflash.spec_decode.policy.plan import Mode, Plan

    class Dictated(FixedPolicy):
        rows = 1

        def modes(self, requests):
            return [Mode(7), *super().modes(requests)]

        def plan(self, load):
            return self.fit(None, load)

        def fit(self, plan, load):
            rows, deepest = 1 if load.prefill else self.rows, self.limits.depth
            return Plan(min(rows - 1, deepest), rows, rows * len(load.requests), rows > deepest + 1)

    runner.make_policy = scheduler.make_policy = lambda _, limits: Dictated(limits, None, None)
    return Dictated


class Engine:
    def __init__(self, arguments: dict) -> None:
        began = time.monotonic()
        from vllm import LLM

        method = arguments.get("speculative_config", {}).get("method")
        self.policy = dictate_plans() if method == "dflash_adaptive" else None
        self.llm = LLM(**arguments)
        self.engine = self.llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.seconds = time.monotonic() - began
        gc.freeze()  # a full collection over vLLM's modules would stall a timed round

    def facts(self) -> dict:
        import vllm
        from vllm.platforms import current_platform
        from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

        config = self.engine.vllm_config
        requests = get_max_concurrency_for_kv_cache_config(config, self.scheduler.kv_cache_config)
        gib = config.cache_config.kv_cache_memory_bytes / 2**30
        runner = self.engine.model_executor.driver_worker.worker.model_runner
        return {
            "gpu": current_platform.get_device_name(),
            "vllm": vllm.__version__,
            "start_seconds": round(self.seconds),
            "block_size": config.cache_config.block_size,
            "stock_graph_tokens": sorted({g.num_tokens for g in runner.cudagraph_manager.graphs}),
            "requests_per_gib": round(requests / gib, 3),
        }

    def steps(self, count: int) -> float:
        """Milliseconds for each. With a step always in flight, the ends cancel."""
        began = time.perf_counter()
        for _ in range(count):
            self.engine.step()
        return (time.perf_counter() - began) / count * 1e3

    def admit(self, clients: int) -> list:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        config, rng = self.engine.model_config, random.Random(0)
        params = SamplingParams(
            temperature=0,
            max_tokens=config.max_model_len - PROMPT,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        for index in range(clients):
            prompt = [rng.randrange(config.get_vocab_size() // 2) for _ in range(PROMPT)]
            self.engine.add_request(f"{index}", {"prompt_token_ids": prompt}, params)
        for _ in range(clients + WARM_UP):
            self.steps(1)
            if not self.scheduler.waiting:
                break
        self.steps(WARM_UP)
        return list(self.scheduler.running)

    def measure(self, clients: int, rows: int, profile: bool) -> dict:
        if self.policy:
            self.policy.rows = rows
        requests, name = self.admit(clients), f"{clients}x{rows}"
        if self.policy:
            self.llm.collective_rpc("speculation_summary")
        before = sum(request.num_tokens for request in requests)
        rounds = [round(self.steps(STEPS), 3) for _ in range(ROUNDS)]
        tokens = sum(request.num_tokens for request in requests) - before
        details = {"rounds": rounds, "tokens_a_step": round(tokens / (clients * ROUNDS * STEPS), 2)}
        if self.policy:
            details["plans"] = self.llm.collective_rpc("speculation_summary")[0]["plans"]
        found = {name: details}
        if len(self.scheduler.running) == clients and not any(r.num_preemptions for r in requests):
            found[f"ms {name}"] = statistics.median(rounds)
        else:
            details["invalid"] = f"only {len(self.scheduler.running)} requests ran throughout"
        if profile:
            details["kernel_us"] = self.kernels()
        self.engine.abort_request([f"{index}" for index in range(clients)])
        self.steps(2)  # those in flight
        return found

    def kernels(self) -> dict[str, float]:
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            self.steps(PROFILED_STEPS)
        times: Counter[str] = Counter()
        for event in trace.key_averages():
            times[event.key[:60]] += event.self_device_time_total / PROFILED_STEPS
        return {name: round(us, 1) for name, us in times.most_common(KERNELS_SHOWN)}
