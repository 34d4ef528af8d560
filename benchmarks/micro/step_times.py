"""Step times, cache capacity and start-up at real models' shapes, beside stock vLLM.

    python benchmarks/micro/step_times.py OUT PAIR [PAIR...] [FLAG...]

A PAIR is a folder with target/config.json and drafter/config.json. One with "mtp" in its name needs
no drafter. The weights are random, so these are times of steps, not of tokens. Flags inside a
PAIR's quotes apply to it alone, as in "pairs/glm+mtp --layers 8 --contexts 300 32000".
"""

import argparse
import copy
import json
import math
import shlex
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

from step_jobs import Job, jobs_of

from vllm_dflash.bench.arguments import count, json_object, named_json
from vllm_dflash.bench.records import Contender
from vllm_dflash.bench.reporting.redaction import Redactor
from vllm_dflash.bench.reporting.text import one_line
from vllm_dflash.bench.running import process
from vllm_dflash.bench.running.card import Card
from vllm_dflash.bench.running.process import EngineFailure, EngineProcess
from vllm_dflash.bench.running.tournament import OUT_OF_MEMORY, OutOfTime

MEASURES = ("steps", "cold", "capacity")
HEADROOM_GIB = 2  # for an engine's graphs and activations, once it has its cache


def add_pair_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--measure",
        nargs="+",
        choices=MEASURES,
        default=["steps"],
        help="cold: start-up with empty compile caches. capacity: tokens of cache with no memory "
        "flag, one engine at a time; after cold, that is also the warm start-up",
    )
    add("--layers", type=count, help="keep at most this many of the target's")
    add("--experts", type=count, help="likewise")
    add("--drafter", type=Path, help="a folder with another drafter's config.json")
    add("--drafts", type=count, help="(default: the drafter's block, or 3)")
    add("--clients", type=count, nargs="+", default=[1, 32])
    add("--contexts", type=count, nargs="+", default=[300, 16000], metavar="TOKENS")
    add("--tree", type=count, metavar="DRAFTS", help="also a tree, at the fewest clients")
    add("--off", type=count, metavar="CLIENTS", help="also with drafting off, beside plain")
    add("--engines", nargs="+", choices=("ours", "stock", "plain"))
    add(
        "--variant",
        type=named_json,
        action="append",
        default=[],
        metavar="NAME=JSON",
        help='one more engine, such as stock-replay={"use_replayssm": true}; "env" works too',
    )
    add("--engine-args", type=json_object, default={}, metavar="JSON", help="for every LLM(...)")
    add("--steps", type=count, default=33, help="in each of three rounds (default: 33)")
    add("--profile", action="store_true", help="also list each step's kernels")


class Run:
    def __init__(self, jobs: list[Job], args: argparse.Namespace, scratch: Path) -> None:
        self.jobs = jobs
        self.args = args
        self.scratch = scratch
        self.card = Card()
        self.began = time.monotonic()
        self.redactor = Redactor()
        self.redactor.learn({"engines": [job.arguments | job.env for job in jobs]})
        self.live: dict[str, EngineProcess] = {}
        self.queue: list[Job] = []

    def run(self) -> None:
        try:
            for measure in MEASURES:
                self.queue = [job for job in self.jobs if job.measure == measure]
                while self.queue:
                    alone = measure == "capacity"
                    size = 1 if alone else self.args.side_by_side
                    if self.queue[0].retried:
                        size = min(size, max(1, sum(job.retried for job in self.jobs) // 2))
                    group = self.queue[:size]
                    del self.queue[:size]
                    self._run_group(group)
        except (OutOfTime, KeyboardInterrupt):
            self._say("stopping early")
        finally:
            for engine in self.live.values():
                engine.stop()
            self._save()

    def _run_group(self, group: list[Job]) -> None:
        for job in group:
            log = self.args.out / "logs" / f"{job.name}{'.retry' * job.retried}.log"
            contender = Contender(job.name, "plain", "", {}, env=job.env)
            self.live[job.name] = EngineProcess(contender, log, self.redactor)
            job.results = {"side_by_side": len(group)}
            self._ask(job, "start", job.arguments, job.steps, job.count)
        loaded = self._hear(group)
        # The largest caches come last, when the other engines have given back their memory.
        waiting = sorted((j for j in loaded if j.steps), key=lambda job: job.results["cache_gib"])
        self._stop([job for job in loaded if not job.steps])
        while waiting:
            wave = self._grant_caches(waiting)
            for job in self._hear(wave):  # nothing is timed until the card is quiet
                self._time(job)
            self._stop(wave)

    def _grant_caches(self, waiting: list[Job]) -> list[Job]:
        """Takes from `waiting` those whose caches fit together. The first gets what there is."""
        free = self.card.free_gib() or math.inf
        wave: list[Job] = []
        while waiting and (not wave or waiting[0].results["cache_gib"] + HEADROOM_GIB <= free):
            wave.append(job := waiting.pop(0))
            gib = min(job.results["cache_gib"], max(free - HEADROOM_GIB, 0))
            free -= gib + HEADROOM_GIB
            self._ask(job, "cache", gib)
        return wave

    def _time(self, job: Job) -> None:
        methods = ("measure", "profile") if job.profile else ("measure",)
        for method, step in product(methods, job.steps if job.measure == "steps" else ()):
            self.live[job.name].ask(method, step, patience=self.args.stall_timeout)
            if not self._hear([job], under=str(step)):
                return

    def _ask(self, job: Job, method: str, *arguments: Any) -> None:
        self.live[job.name].ask(method, *arguments, patience=self.args.start_timeout)

    def _hear(self, jobs: list[Job], under: str | None = None) -> list[Job]:
        """Waits for each one's answer, and saves it. Returns those that gave one."""
        pending = list(jobs)
        while pending:
            if time.monotonic() - self.began > self.args.time_limit:
                raise OutOfTime
            job = pending.pop(0)
            engine = self.live[job.name]
            try:
                if not engine.answered(0.05):
                    pending.append(job)
                    continue
                if under:
                    job.results.setdefault("steps", {}).setdefault(under, {}).update(engine.reply)
                else:
                    job.results |= engine.reply
                brief = {k: v for k, v in engine.reply.items() if not isinstance(v, list | dict)}
                self._say(f"{job.name} {under or ''} {brief}")
            except EngineFailure as error:
                self._fail(job, str(error))
            self._save()
        return [job for job in jobs if job.name in self.live]

    def _fail(self, job: Job, reason: str) -> None:
        engine = self.live.pop(job.name)
        engine.stop()
        job.results |= {"error": reason[:500], "log_tail": engine.log_tail()}
        self._say(f"{job.name} FAILED: {reason[:500]}")
        crowded = job.results["side_by_side"] > 1 and not job.retried
        # A second start would not be cold.
        if crowded and job.measure == "steps" and OUT_OF_MEMORY.search(engine.read_log()):
            job.retried = True
            self.queue.append(job)

    def _stop(self, jobs: list[Job]) -> None:
        for job in jobs:
            if engine := self.live.pop(job.name, None):
                engine.stop()
        if jobs and self.card.name():
            time.sleep(1)  # the driver takes a moment to release their memory

    def _save(self) -> None:
        engines = [vars(job) | {"steps": list(map(str, job.steps))} for job in self.jobs]
        text = json.dumps({"command": sys.argv[1:], "engines": engines}, default=str)
        saved = self.redactor.shareable(json.loads(text.replace(f"{self.scratch}/", "")))
        (draft := self.args.out / "results.tmp").write_text(json.dumps(saved, indent=1))
        draft.replace(self.args.out / "results.json")

    def _say(self, text: str) -> None:
        seconds = time.monotonic() - self.began
        print(f"[{seconds:4.0f} s] {self.redactor.text(text)}", file=sys.stderr)


def summary(jobs: list[Job]) -> list[str]:
    """A line for each engine and each of its steps, with our ratio to each rival."""
    lines = []
    for job in jobs:
        found = job.results
        shown = ("requests_per_gib",) if job.measure == "steps" else ("start_seconds",)
        shown += ("cache_tokens",) * (job.measure == "capacity") + ("step", "delegation", "error")
        facts = [one_line(f"{key} {found[key]}") for key in shown if found.get(key)]
        lines.append(f"{job.name}: {'; '.join(facts) or 'did not run'}")
        for step in job.steps if job.measure == "steps" else ():
            if timed := found.get("steps", {}).get(str(step)):
                words = [timed.get("ms") and f"{timed['ms']:.2f} ms", timed.get("took")]
                words += [*_ratios(job, step, timed.get("ms"), jobs), timed.get("problem")]
                lines.append(f"    {step}: {', '.join(filter(None, words))}")
    return lines


def _ratios(job: Job, step: Any, ms: float | None, jobs: list[Job]) -> list[str]:
    """A tree is set beside stock's chain, which has fewer rows."""
    if not (ms and job.engine.startswith("ours")):
        return []
    rivals = [other for other in jobs if other.pair == job.pair and other.engine != job.engine]
    return [
        f"{ms / theirs:.2f}x {other.engine}" + f"'s {same}" * (same != step)
        for other in rivals
        for same in other.steps
        if same == step or (other.engine.startswith("stock") and _is_narrower(same, step))
        if (theirs := other.results.get("steps", {}).get(str(same), {}).get("ms"))
    ]


def _is_narrower(chain: Any, tree: Any) -> bool:
    return chain._replace(rows=tree.rows) == tree and chain.rows < tree.rows


def plan(args: argparse.Namespace, scratch: Path) -> list[Job]:
    parser = argparse.ArgumentParser(prog="PAIR", add_help=False)
    add_pair_flags(parser)
    jobs: list[Job] = []
    for given in args.pairs:
        folder, dashes, flags = given.partition(" --")
        own = parser.parse_args(shlex.split(dashes + flags), copy.deepcopy(args))
        name = Path(folder).resolve().name
        while any(job.pair == name for job in jobs):
            name += "+again"
        try:
            jobs += jobs_of(name, Path(folder), own, scratch)
        except (ValueError, OSError) as error:
            raise ValueError(f"{folder}: {error}") from None
    return jobs


def main(argv: list[str] | None = None) -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="for results.json and each engine's log")
    add("pairs", nargs="+", metavar="PAIR")
    add_pair_flags(parser)
    add("--side-by-side", type=count, default=10, help="engines that load at once (default: 10)")
    add("--start-timeout", type=count, default=330, help="seconds, for each half of a start")
    add("--stall-timeout", type=count, default=90, help="seconds, for a round of steps")
    add("--time-limit", type=count, default=math.inf, help="seconds; then report what there is")
    args = parser.parse_args(argv)
    process.COMMAND = [sys.executable, str(Path(__file__).with_name("step_engine.py"))]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            jobs = plan(args, Path(scratch))
            (args.out / "logs").mkdir(parents=True)  # fails if OUT holds an earlier run
        except (ValueError, OSError) as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        run = Run(jobs, args, Path(scratch))
        run.run()
    print(run.redactor.text("\n".join(summary(jobs))))
    return int(not all(map(_is_complete, jobs)))


def _is_complete(job: Job) -> bool:
    timed = job.results.get("steps", {})
    sound = [str(s) in timed and "problem" not in timed[str(s)] for s in job.steps]
    return "start_seconds" in job.results and (job.measure != "steps" or all(sound))


if __name__ == "__main__":
    sys.exit(main())
