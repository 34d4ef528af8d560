"""A step's results on their way to the host."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from vllm_dflash.model_executor.messages import Report, ReportedOutput
from vllm_dflash.spec_decode.buffers import TALLIES
from vllm_dflash.spec_decode.kernels.drafting.arrange import unpack_forecast


def mark() -> torch.Event:
    """A point in the device's work. A host that waits for it sleeps."""
    event = torch.Event(enable_timing=True, blocking=True)
    event.record()
    return event


class Interval(NamedTuple):
    start: torch.Event
    end: torch.Event


class LateDraft:
    """vLLM's speculator drafts after the output has left, so its time is reported a step late."""

    interval: Interval | None = None

    def ended(self, start: torch.Event) -> Interval | None:
        """Returns the interval of the step before."""
        before = self.interval
        self.interval = Interval(start, mark())
        return before


class Measures(NamedTuple):
    """A report whose parts are still on the device."""

    draft: Interval | None
    verify: Interval
    missed_graph: bool
    forecast: np.ndarray | None

    def read(self) -> Report:
        self.verify.end.synchronize()  # a host sync; the next step is queued by now
        draft_ms = self.draft.start.elapsed_time(self.draft.end) if self.draft else 0.0
        verify_ms = self.verify.start.elapsed_time(self.verify.end)
        forecast = None if self.forecast is None else unpack_forecast(self.forecast)
        return Report(draft_ms, verify_ms, self.missed_graph, forecast)


@dataclass
class PendingOutput(AsyncModelRunnerOutput):
    finish: Callable[[], ModelRunnerOutput]
    inner: AsyncModelRunnerOutput | None = None  # the output that `finish` builds on

    def get_output(self) -> ModelRunnerOutput:
        return self.finish()

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.inner.get_kv_connector_output() if self.inner else None


def unpack_output(req_ids: list[str], packed: np.ndarray, report: Report) -> ReportedOutput:
    """From the host's copy of `Verdict.packed`."""
    counts, verified, drafted = packed[:, :TALLIES].T.tolist()
    tokens = packed[:, TALLIES : TALLIES + max(counts)].tolist()
    return ReportedOutput(
        req_ids=req_ids,
        sampled_token_ids=[row[:count] for row, count in zip(tokens, counts, strict=True)],
        num_drafted_tokens_per_req=drafted,
        num_verified_tokens_per_req=verified,
        report=report,
    )


def extend_output(output: ModelRunnerOutput) -> ReportedOutput:
    return ReportedOutput(**{field.name: getattr(output, field.name) for field in fields(output)})
