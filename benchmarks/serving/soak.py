"""Soak `vllm serve` with mixed, swinging and aborting traffic, then give a verdict.

    python benchmarks/serving/soak.py TARGET [DRAFTER] [-- VLLM SERVE FLAGS...]
    python benchmarks/serving/soak.py TARGET [DRAFTER] --seconds 15 --prompts prompts.jsonl

Adapters from `--lora-modules`, among the server's flags, join the traffic.
It needs no network beyond 127.0.0.1, and exits with 0 only if every check holds. A run of under a
minute is a smoke run: it leaves out `vllm bench serve`, and need not preempt or show flat memory.
"""

import argparse
import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import launched, serving
from soak_traffic import CYCLE, Client

from vllm_dflash.bench.workload.prompts import Prompt, read_prompts
from vllm_dflash.options import METHOD

SMOKE_S, CYCLE_S, SAMPLE_S = 60, 120, 2
FLAT_MIB = 256  # how far the second half's peak may lie above the first half's


class Hang(Exception):
    pass


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("target")
    add("drafter", nargs="?")
    add("--options", help="speculator_options, as JSON")
    add("--prompts", type=Path, help="as for vllm-dflash bench (default: its built-in set)")
    add("--seconds", type=float, default=240, help="of traffic (default: 240)")
    add("--connections", type=int, default=512, help="at the peaks (default: 512)")
    add("--patience", type=float, default=60, help="seconds that make a stall a hang (default: 60)")
    add("--start-timeout", type=float, default=600, help="in seconds (default: 600)")
    add("--seed", type=int, default=0)
    add("--out", type=Path, help="a folder for the logs and soak.json (default: a temporary one)")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    if min(args.seconds, args.connections, args.patience) <= 0:
        parser.error("--seconds, --connections and --patience must be above 0")
    try:
        args.prompts = read_prompts(args.prompts)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.server = sys.argv[split + 1 :]
    args.out = args.out or Path(tempfile.mkdtemp(prefix="soak-"))
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def gpu_mib() -> int | None:
    """In use on all of the host's cards, by any process."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, timeout=30).split()))


class Soak:
    def __init__(self, args: argparse.Namespace, server: subprocess.Popen, url: str) -> None:
        self.args, self.server, self.url = args, server, url
        self.full = args.seconds >= SMOKE_S
        self.samples: list[dict[str, Any]] = []
        self.metrics: Counter[str] = Counter()
        self.bench: Counter[str] = Counter()
        self.client: Client | None = None
        self.hang: str | None = None

    def log(self) -> str:
        return (self.args.out / "server.log").read_text(encoding="utf-8", errors="replace")

    async def run(self) -> None:
        # A connection is used once, so none is caught by the server's keep-alive timeout.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(
            self.url, connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 20
        ) as self.http:
            try:
                async with asyncio.timeout(self.args.start_timeout):
                    client = self.client = await self.start()
            except TimeoutError:
                self.hang = f"the server did not start in {self.args.start_timeout:g} s"
                return
            tasks = {asyncio.create_task(self.watch()), asyncio.create_task(self.drive(client))}
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks | client.connections:
                task.cancel()
            await asyncio.wait(tasks | client.connections)
            try:
                done.pop().result()
            except (Hang, aiohttp.ClientError) as error:
                self.hang = str(error)

    async def start(self) -> Client:
        while True:
            if self.server.poll() is not None:
                sys.exit(f"{self.log()[-6000:]}\nThe server did not start: see {self.args.out}")
            with contextlib.suppress(aiohttp.ClientError):
                async with self.http.get("/v1/models", raise_for_status=True) as reply:
                    self.model, *others = (await reply.json())["data"]
                    break
            await asyncio.sleep(0.5)
        prompts = [await self.tokenize(prompt) for prompt in self.args.prompts]
        sizes = re.findall(r"KV cache size: ([\d,]+) tokens", self.log())
        cache = sum(int(size.replace(",", "")) for size in sizes)
        print(f"The server is up, with a cache of {cache:,} tokens. Logs: {self.args.out}")
        adapters = [model["id"] for model in others if model.get("parent")]
        length = self.model["max_model_len"]
        return Client(self.http, prompts, adapters, length, cache, self.args.seed)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if prompt.prompt_token_ids:
            return prompt.prompt_token_ids
        chat = prompt.messages or [{"role": "user", "content": prompt.prompt}]
        for body in ({"messages": chat}, {"prompt": prompt.prompt}):  # a base model has no chat
            async with self.http.post("/tokenize", json=body) as reply:
                if reply.ok:
                    return (await reply.json())["tokens"]
                refusal = await reply.text()
        sys.exit(f"{prompt.location}: {refusal}")

    async def drive(self, client: Client) -> None:
        args = self.args
        cycles = max(2, round(args.seconds / CYCLE_S)) if self.full else 1
        for cycle in range(cycles):
            if self.full:
                client.connections.add(asyncio.create_task(self.run_bench(cycle)))
            for phase in CYCLE:
                await client.run(phase, args.connections, phase.share * args.seconds / cycles)
        waiting = client.connections
        while waiting:  # a slow server may take long to drain, which is no hang
            done, waiting = await asyncio.wait(waiting, timeout=args.patience)
            if not done:
                raise Hang(f"none of {len(waiting)} connections closed in {args.patience:g} s")
            for task in done:
                task.cancelled() or task.result()
        try:
            async with asyncio.timeout(args.patience):
                await client.send(client.request(rare=False))
                while (await self.sample())["requests"]:  # aborted ones must not linger
                    await asyncio.sleep(0.5)
        except TimeoutError:
            raise Hang("the server still held requests after the last client left") from None

    async def run_bench(self, cycle: int) -> None:
        args, name = self.args, f"bench-{cycle}"
        result, length = args.out / f"{name}.json", min(256, self.model["max_model_len"] // 4)
        result.unlink(missing_ok=True)
        flags = f"""bench serve --base-url {self.url} --dataset-name random --seed {cycle}
            --random-input-len {length} --random-output-len {length // 2} --random-range-ratio 0.5
            --num-prompts {args.connections} --max-concurrency {max(1, args.connections // 4)}
            --temperature {cycle % 2} --disable-tqdm --save-result""".split()
        flags += ["--model", args.target, "--served-model-name", self.model["id"]]
        with launched([*flags, "--result-filename", str(result)], args.out / f"{name}.log") as run:
            while run.poll() is None:
                await asyncio.sleep(0.5)
        totals = json.loads(result.read_text()) if result.exists() else {"broken": 1}
        self.bench.update({key: totals.get(key, 0) for key in ("completed", "failed", "broken")})

    async def sample(self) -> dict[str, Any]:
        async with self.http.get("/metrics", raise_for_status=True) as reply:
            families = text_string_to_metric_families(await reply.text())
        metrics: Any = Counter()
        for sample in (sample for family in families for sample in family.samples):
            metrics[sample.name.removeprefix("vllm:").removesuffix("_total")] += sample.value
        self.metrics, family = metrics, psutil.Process(self.server.pid).children(recursive=True)
        resident = 0
        for process in (psutil.Process(self.server.pid), *family):
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        now = {
            "time": time.time(),
            "requests": metrics["num_requests_running"] + metrics["num_requests_waiting"],
            "tokens": metrics["generation_tokens"],
            "cache_use": metrics["kv_cache_usage_perc"],
            "preemptions": metrics["num_preemptions"],
            "host_mib": resident >> 20,
            "gpu_mib": await asyncio.to_thread(gpu_mib),
        }
        self.samples.append(now)
        return now

    async def watch(self) -> None:
        """Ends only by raising."""
        tokens, deadline = -1, time.monotonic() + self.args.patience
        while self.server.poll() is None:
            with contextlib.suppress(TimeoutError, aiohttp.ClientError, psutil.Error):
                now = await asyncio.wait_for(self.sample(), self.args.patience)
                if now["tokens"] > tokens:
                    tokens, deadline = now["tokens"], time.monotonic() + self.args.patience
            if time.monotonic() > deadline:
                raise Hang(f"no token for {self.args.patience:g} s")
            await asyncio.sleep(SAMPLE_S)
        raise Hang(f"the server exited with status {self.server.returncode}")

    def verdict(self) -> Iterator[tuple[bool | None, str, str]]:
        """Each check: whether it holds (None if it only informs), its name, and what was seen."""
        yield self.hang is None, "hangs", self.hang or "none"
        if self.client is None:
            return
        counts, failures, metrics = self.client.counts, self.client.failures, self.metrics
        seen = f"{failures.total()} failed, {counts['completed']} completed, "
        seen += f"{counts['aborted']} aborted, {counts['tokens']} tokens"
        seen += "".join(f"\n    {n} x {why}" for why, n in failures.most_common(5))
        yield not failures and counts["completed"] > 0, "requests", seen
        kinds = ("penalty", "schema", "adapter")
        yield None, "completed with", ", ".join(f"{kind} {counts[kind]}" for kind in kinds)
        if self.full:
            held = self.bench["completed"] > 0 and self.bench["completed"] == self.bench.total()
            yield held, "vllm bench serve", str(dict(self.bench))
        log = self.log()
        kernels = sorted(set(re.findall(r" during inference: (\S+?)(?: \(.*)?\. This", log)))
        if "JIT monitor activated" in log:
            yield not kernels, "kernels compiled", ", ".join(kernels) or "none after start-up"
        else:
            yield None, "kernels compiled", "unknown: vLLM's JIT monitor was off"
        errors = [line for line in log.splitlines() if " ERROR " in line or line[:6] == "ERROR "]
        yield not errors, "errors logged", "\n    ".join(errors[-8:]) or "none"
        for name, key in (("GPU memory", "gpu_mib"), ("host memory", "host_mib")):
            used = [sample[key] for sample in self.samples if sample[key] is not None]
            if half := len(used) // 2:
                growth = max(used[half:]) - max(used[:half])
                shown = " ".join(map(str, [*used[: -1 : max(1, len(used) // 8)], used[-1]]))
                flat = growth <= FLAT_MIB if self.full and key == "gpu_mib" else None
                yield flat, name, f"{shown} MiB; second half's peak {growth:+} MiB"
        preempted = int(metrics["num_preemptions"])
        fullest = max((sample["cache_use"] for sample in self.samples), default=0)
        seen = f"{preempted}; the cache was seen {fullest:.0%} full"
        yield preempted > 0 if self.full else None, "preemptions", seen
        steps = metrics["dflash_steps"]
        for kind in ("missed_graph", "general", "drafting_off", "with_trees") if steps else ():
            seen = f"{metrics[f'dflash_steps_{kind}'] / steps:.1%} of {steps:.0f}"
            yield None, f"steps {kind}".replace("general", "on fallback").replace("_", " "), seen
        if drafts := metrics["spec_decode_num_drafts"]:
            length = 1 + metrics["spec_decode_num_accepted_tokens"] / drafts
            yield None, "acceptance length", f"{length:.2f}"


def main() -> int:
    args = parse()
    # With dots, so that the user's own --speculative-config.KEY flags add to these.
    spec = {"method": METHOD, "model": args.drafter, "speculator_options": args.options}
    serve = [args.target, *(f"--speculative-config.{k}={v}" for k, v in spec.items() if v)]
    with serving(serve + args.server, args.out / "server.log") as (server, url):
        soak = Soak(args, server, url)
        asyncio.run(soak.run())
        checks = list(soak.verdict())
    for held, name, seen in checks:
        print(f"{'' if held is None else 'ok' if held else 'FAIL':4} {name:20} {seen}")
    passed = all(held is not False for held, _, _ in checks)
    print("Verdict:", "passed" if passed else "FAILED")
    record = {"passed": passed, "checks": checks, "samples": soak.samples}
    (args.out / "soak.json").write_text(json.dumps(record, indent=1))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
