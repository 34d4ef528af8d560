"""The closed loop: each client sends its next prompt as soon as its last one finishes."""

import statistics
import time
import uuid
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_dflash.bench.records import Cell, Timing, Workload

SWING_MIN_REQUESTS, SWING_REQUESTS_PER_CLIENT = 4, 2  # in each phase


@dataclass(frozen=True)
class Request:
    """What `LLMEngine.add_request` is given."""

    prompt: dict[str, Any]
    params: Any
    adapter: Any = None

    @property
    def length(self) -> int:
        return len(self.prompt["prompt_token_ids"])


@dataclass(frozen=True)
class Schedule:
    """Request `i` is sent once fewer than `limits[i]` are running."""

    limits: list[int]
    stop_below: int  # the clock stops when all are sent and fewer than this are running

    @classmethod
    def steady(cls, clients: int, requests: int) -> "Schedule":
        """Timed until a client finds no prompt left: whole requests at one client, no drain."""
        return cls([clients] * requests, clients)

    @classmethod
    def of(cls, cell: Cell, workload: Workload) -> "Schedule":
        first = cell.clients[0]
        if not cell.swings:
            each = workload.traffic_of(cell).requests_per_client or workload.requests_per_client
            return cls.steady(first, max(workload.min_requests, each * first))
        limits: list[int] = []
        for before, clients in zip((first, *cell.clients), (*cell.clients, first), strict=True):
            requests = max(SWING_MIN_REQUESTS, SWING_REQUESTS_PER_CLIENT * clients)
            limits += [min(before, clients)] + [clients] * (requests - 1)
        return cls(limits, 1)


@dataclass(slots=True)
class _Answer:
    number: int
    prompt_length: int
    greedy: bool
    sent: float
    first: float = 0.0
    last: float = 0.0
    steps: int = 0
    cached: int = 0
    tokens: list[int] = field(default_factory=list)
    finished: bool = False


def drive(
    engine: Any,
    requests: Sequence[Request],
    schedule: Schedule,
    heartbeat: Callable[[], None],
    clock: Callable[[], float] = time.perf_counter,
) -> Timing:
    """Run `schedule` on an `LLMEngine` whose outputs are deltas, then abort what is left."""
    limits, prefix = schedule.limits, uuid.uuid4().hex[:8]
    answers: list[_Answer] = []
    running: dict[str, _Answer] = {}
    live = peak = 0
    began = now = beat = clock()
    while True:
        while (number := len(answers)) < len(limits) and len(running) < limits[number]:
            request, name = requests[number % len(requests)], f"{prefix}-{number}"
            running[name] = _Answer(number, request.length, not request.params.temperature, clock())
            answers.append(running[name])
            engine.add_request(name, request.prompt, request.params, lora_request=request.adapter)
            live += request.length
        if len(answers) == len(limits) and len(running) < schedule.stop_below:
            break
        outputs = engine.step()
        now = clock()
        for output in outputs:
            answer, delta = running[output.request_id], output.outputs[0]
            if delta.token_ids:
                if not answer.steps:
                    answer.first, answer.cached = now, output.num_cached_tokens or 0
                answer.last = now
                answer.steps += 1
                answer.tokens += delta.token_ids
                live += len(delta.token_ids)
            if output.finished:
                if delta.finish_reason not in ("stop", "length", "repetition"):
                    raise RuntimeError(f"a request ended with {delta.finish_reason!r}")
                answer.finished = True
                live -= answer.prompt_length + len(answer.tokens)
                del running[output.request_id]
        peak = max(peak, live)
        if now - beat > 1:
            beat = now
            heartbeat()
    engine.abort_request(list(running))
    return _summarize(answers, now - began, limits[0], peak)


def _summarize(answers: list[_Answer], seconds: float, opening: int, peak: int) -> Timing:
    started = [r for r in answers if r.steps]
    finished = [r for r in started if r.finished]
    token_ms = sorted(
        1e3 * (r.last - r.first) / (len(r.tokens) - 1) for r in finished if r.steps > 1
    )
    # The opening requests arrive in one burst and queue behind each other's prefill.
    settled = [r for r in started if r.number >= opening] or started
    tokens = sum(len(r.tokens) for r in started)
    decode_steps = sum(r.steps - 1 for r in started)  # the prefill gives the first token
    return Timing(
        seconds=seconds,
        tokens=tokens,
        requests=len(finished),
        token_ms_median=statistics.median(token_ms) if token_ms else None,
        token_ms_p99=token_ms[len(token_ms) * 99 // 100] if token_ms else None,
        first_token_ms_median=1e3 * statistics.median(r.first - r.sent for r in settled),
        tokens_per_step=(tokens - len(started)) / decode_steps if decode_steps else None,
        peak_kv_tokens=peak,
        checksums={r.number: zlib.crc32(array("q", r.tokens)) for r in finished if r.greedy},
        cached_share=sum(r.cached for r in started) / sum(r.prompt_length for r in started),
    )
