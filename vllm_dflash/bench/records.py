"""What a run measured, as saved in `results.json`."""

from pathlib import Path
from typing import Any, Literal

import msgspec

VERSION = 1


class Cell(msgspec.Struct, frozen=True):
    """One load. Several client counts make a swing, which ends back at the first."""

    clients: tuple[int, ...]
    temperature: float
    top_p: float

    @property
    def swings(self) -> bool:
        return len(self.clients) > 1

    @property
    def sampling(self) -> str:
        if self.temperature == 0:
            return "greedy"
        return f"temperature {self.temperature:g}" + f", top-p {self.top_p:g}" * (self.top_p < 1)

    def __str__(self) -> str:
        noun = "client" if self.clients == (1,) else "clients"
        return f"{':'.join(map(str, self.clients))} {noun}, {self.sampling}"


class Workload(msgspec.Struct, frozen=True):
    cells: list[Cell]
    passes: int
    max_tokens: int
    min_requests: int
    requests_per_client: int


class Startup(msgspec.Struct):
    seconds: float
    kv_tokens: int | None = None
    graph_pool_gib: float | None = None  # this engine's own, whatever else is on the card
    graph_log_gib: float | None = None  # vLLM's figure, a drop in free memory: only if alone
    total_gib: float | None = None
    worker_pid: int | None = None
    side_by_side: int = 1


class Failure(msgspec.Struct):
    reason: str
    log_tail: str


class Contender(msgspec.Struct):
    name: str
    kind: Literal["plain", "stock", "ours"]
    group: str  # best stock is taken among contenders of one group and target
    arguments: dict[str, Any]  # of `LLM(...)`
    profile_context: int | None = None  # for stock's adaptive verification; None: its default
    only: list[tuple[int, ...]] | None = None  # the loads that it runs; None: all
    startup: Startup | None = None
    failure: Failure | None = None

    def runs(self, cell: Cell) -> bool:
        return self.only is None or cell.clients in self.only


class Timing(msgspec.Struct):
    seconds: float
    tokens: int
    requests: int  # those that finished
    token_ms_median: float | None
    token_ms_p99: float | None
    first_token_ms_median: float
    tokens_per_step: float | None
    peak_kv_tokens: int
    checksums: dict[int, int]  # of each finished request's tokens, by its number; greedy only

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


class Measurement(msgspec.Struct):
    contender: str
    cell: Cell
    repeat: int
    timing: Timing
    sm_mhz: float | None = None
    gpu_busy_percent: float | None = None
    speculation: dict[str, Any] | None = None  # our worker's account of what it ran


class Results(msgspec.Struct, kw_only=True):
    version: int = VERSION
    started: str
    command: list[str]
    gpu: str | None
    packages: dict[str, str]
    prompts: str
    workload: Workload
    contenders: list[Contender]
    measurements: list[Measurement] = []
    ended: str = "unfinished"  # or "complete", "time limit", "interrupted"

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves a whole one."""
        draft = path.with_suffix(".tmp")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict)
            if saved.get("version") != VERSION:
                raise ValueError(f"its version is {saved.get('version')!r}, not {VERSION}")
            return msgspec.convert(saved, cls, str_keys=True)
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{path} is not a results file that can be read: {error}") from None
