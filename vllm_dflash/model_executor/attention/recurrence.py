"""Recurrent layers that can take part in the captured step."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from vllm.v1.worker.utils import AttentionGroup

from vllm_dflash.model_executor.attention.short_conv import ShortConvBackend
from vllm_dflash.model_executor.attention.short_conv_step import ShortConvRecurrence
from vllm_dflash.spec_decode.batch import Batch
from vllm_dflash.spec_decode.buffers import Rows, Verdict

if TYPE_CHECKING:
    from vllm_dflash.model_executor.runner import Runner


class Recurrence(Protocol):
    """One object for all of a target's recurrent layers.

    vLLM's general step replays the same chain graphs on inputs that it has laid out itself. Then
    `batch.tokens` is 0, and only the parts of `Rows` that are vLLM's are filled.
    """

    def __init__(self, runner: "Runner", batch: Batch, rows: Rows, verdict: Verdict) -> None: ...

    def before(self, state_rows: np.ndarray, fixed: np.ndarray) -> None:
        """On the host, after the batch's upload and before its graphs."""

    def metadata(self, tokens: int, tree: bool) -> dict[str, Any]:
        """By layer, inside the forward graph."""

    def commit(self, requests: int) -> None:
        """Inside a graph, after acceptance: leave the state of the accepted path."""


def recurrence_type(group: AttentionGroup) -> type[Recurrence] | None:
    return ShortConvRecurrence if group.backend is ShortConvBackend else None
