"""The parent's handle on one contender's process (`engine.py`)."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from vllm_dflash.bench.records import Contender

COMMAND = [sys.executable, "-m", "vllm_dflash.bench.engine"]
ENVIRONMENT = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # lets the engine send functions to its own worker
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}
TAIL_LINES, TAIL_COLUMNS = 12, 240


class EngineFailure(Exception):
    pass


class EngineProcess:
    def __init__(self, contender: Contender, log: Path) -> None:
        self.contender, self.log = contender, log
        self.reply: Any = None
        self._connection, theirs = Pipe()
        self._hung = False
        with theirs, log.open("xb") as output:
            self._process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | ENVIRONMENT | contender.env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that vLLM's own children can be ended with it
            )

    def ask(self, method: str, *arguments: Any, patience: float) -> None:
        """`patience` is how many seconds the engine may stay silent."""
        self._patience, self._heard = patience, time.monotonic()
        with contextlib.suppress(OSError):  # `answered` reports a dead process
            self._connection.send((method, arguments))

    def answered(self, wait: float) -> bool:
        """Whether `reply` now holds the answer. Raises if none will come."""
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll(wait):
                kind, self.reply = self._connection.recv()
                self._heard = time.monotonic()
                if kind == "error":
                    raise EngineFailure(self.reply)
                return kind == "done"
        if (status := self._process.poll()) is not None:
            raise EngineFailure(f"its process exited with status {status}")
        if time.monotonic() - self._heard > self._patience:
            self._hung = True
            raise EngineFailure(f"timed out after {self._patience:g} s")
        return False

    def stop(self) -> None:
        if self._connection.closed:
            return
        with contextlib.suppress(ProcessLookupError):
            if self._hung:
                os.killpg(self._process.pid, signal.SIGABRT)  # each process logs its stacks
                time.sleep(0.5)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._connection.close()

    def read_log(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def log_tail(self) -> str:
        """The last lines; those of the engine core if it failed, since they hold the cause."""
        lines = [line for line in self.read_log().splitlines() if line.strip()]
        errors = [line for line in lines if line.startswith("(") and " ERROR " in line]
        return "\n".join(line[:TAIL_COLUMNS] for line in (errors or lines)[-TAIL_LINES:])

    def logged_graph_gib(self) -> float | None:
        sizes = re.findall(r"Graph capturing finished in .* took ([\d.]+) GiB", self.read_log())
        return float(sizes[-1]) if sizes else None
