"""One contender's process: starts an engine, then runs what `process.py` asks of it."""

import gc
import json
import os
import resource
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from vllm_dflash.bench.load import Schedule, drive
from vllm_dflash.bench.prompts import Prompt, tokenize
from vllm_dflash.bench.records import Cell, Contender, Startup, Timing, Workload

USUAL_MODEL_LEN = 8192  # a model's full length may not fit the fixed KV cache
WARM_UP_TOKENS = 24
PROFILE_CONTEXT = "VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN"
# The `LLM(...)` arguments that decide the tokenizer and the model's length.
MODEL_KEYS = {"model", "revision", "code_revision", "trust_remote_code", "hf_overrides", "hf_token"}
MODEL_KEYS |= {"tokenizer", "tokenizer_mode", "tokenizer_revision", "skip_tokenizer_init"}
MODEL_KEYS |= {"config_format", "max_model_len", "dtype"}


class Engine:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def prepare(self, contender: Contender, workload: Workload, prompts: list[Prompt]) -> str:
        """Tokenize before any weight loads. Returns what is wrong with a prompt, if anything."""
        from vllm import EngineArgs
        from vllm.tokenizers import cached_tokenizer_from_config

        self.contender, self.workload = contender, workload
        given = {key: value for key, value in contender.arguments.items() if key in MODEL_KEYS}
        model = EngineArgs(**given).create_model_config()
        tokenizer, limit = cached_tokenizer_from_config(model), model.max_model_len
        try:
            self.prompts = [tokenize(p, tokenizer, workload.max_tokens, limit) for p in prompts]
        except ValueError as error:
            return str(error)
        needed = max(map(len, self.prompts)) + workload.max_tokens
        self.arguments = {"max_model_len": min(limit, max(USUAL_MODEL_LEN, needed))}
        return ""

    def start(self) -> Startup:
        from vllm import LLM, envs

        self.profile_context = self.contender.profile_context or getattr(envs, PROFILE_CONTEXT)
        spec = self.contender.arguments.get("speculative_config") or {}
        self.adaptive = self.contender.kind == "stock" and spec.get("enable_adaptive_verification")
        if self.adaptive:  # this profile is taken on a busy card and discarded: keep it short
            os.environ[PROFILE_CONTEXT] = "16"
        began = time.perf_counter()
        self.llm = LLM(**(self.arguments | self.contender.arguments))
        seconds = time.perf_counter() - began
        gc.freeze()  # a full collection over vLLM's modules would stall the timed loop
        pid, pool_gib = self.llm.collective_rpc(_graph_pools)[0]
        kv_tokens = self.llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
        return Startup(seconds, kv_tokens, graph_pool_gib=pool_gib, worker_pid=pid)

    def profile(self) -> float:
        """Redo stock's cost profile now that the card is quiet. Returns the seconds it took."""
        began = time.perf_counter()
        if self.adaptive:
            self.llm.collective_rpc(_profile_again, args=(self.profile_context,))
        return time.perf_counter() - began

    def warm_up(self) -> None:
        """Touch each load briefly, since kernels compile on first use."""
        cells, max_tokens = self.workload.cells, min(WARM_UP_TOKENS, self.workload.max_tokens)
        loads = {(n, cell.temperature, cell.top_p) for cell in cells for n in cell.clients}
        for clients, temperature, top_p in sorted(loads, reverse=True):
            cell = Cell((clients,), temperature, top_p)
            self._drive(cell, Schedule.steady(clients, clients + 1), max_tokens)
        self._speculation()

    def measure(self, cell: Cell) -> tuple[Timing, dict[str, Any] | None]:
        timing = self._drive(cell, Schedule.of(cell, self.workload), self.workload.max_tokens)
        return timing, self._speculation()

    def _drive(self, cell: Cell, schedule: Schedule, max_tokens: int) -> Timing:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=cell.temperature,
            top_p=cell.top_p,
            max_tokens=max_tokens,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        timing = drive(self.llm.llm_engine, self.prompts, schedule, params, self._heartbeat)
        self.llm.collective_rpc(_finish_queued_work)  # or it would run in the next one's turn
        return timing

    def _heartbeat(self) -> None:
        self.connection.send(("alive", None))

    def _speculation(self) -> dict[str, Any] | None:
        if self.contender.kind != "ours":
            return None
        try:
            return json.loads(json.dumps(self.llm.collective_rpc("speculation_summary")[0]))
        except Exception as error:  # the timing is worth keeping without it
            return {"error": str(error)}


def _graph_pools(worker: Any) -> tuple[int, float | None]:
    import torch

    if not torch.cuda.is_initialized():
        return os.getpid(), None
    private = [s for s in torch.cuda.memory_snapshot() if any(s.get("segment_pool_id", ()))]
    return os.getpid(), sum(segment["total_size"] for segment in private) / 2**30


def _profile_again(worker: Any, context: int) -> None:
    from vllm import envs

    setattr(envs, PROFILE_CONTEXT, context)
    worker.model_runner.profile_adaptive_verification()


def _finish_queued_work(worker: Any) -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _die_with_parent() -> None:
    os.read(0, 1)  # the parent never writes: this returns when it is gone, however it went
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(descriptor: int, engine_class: type[Engine] = Engine) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a hang is aborted, to log its stacks
    connection = Connection(descriptor)
    engine = engine_class(connection)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(("done", getattr(engine, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send(("error", f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(int(sys.argv[1]))
