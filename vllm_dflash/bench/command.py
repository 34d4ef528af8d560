"""Measure what speculation gains on your model, card and prompts."""

import argparse
import contextlib
import shutil
import signal
import sys
import time
from importlib import metadata
from pathlib import Path

from vllm_dflash.bench.arguments import add_arguments
from vllm_dflash.bench.card import GIB, Card, default_kv_gib, footprint_gib
from vllm_dflash.bench.contenders import Lineup, StockDrafter
from vllm_dflash.bench.plot import plot
from vllm_dflash.bench.prompts import read_prompts
from vllm_dflash.bench.records import Cell, Contender, Results, Workload
from vllm_dflash.bench.report import render
from vllm_dflash.bench.tournament import BadPrompt, Limits, Tournament
from vllm_dflash.checkpoints import read_drafter

__all__ = ["add_arguments", "run"]

OPEN_DEPTH = 7  # the full depth of a drafter that has no block


def run(args: argparse.Namespace) -> int:
    """0 if all went well, 1 if a contender failed or nothing was measured, 2 for bad input."""
    try:
        if bool(args.target) == bool(args.report):
            raise ValueError("give either TARGET [DRAFTER] or --report RESULTS.json")
        return _render_saved(args) if args.report else _benchmark(args)
    except (ValueError, OSError) as error:
        print(f"vllm-dflash bench: {error}", file=sys.stderr)
        return 2


def _render_saved(args: argparse.Namespace) -> int:
    runs = [Results.load(path / "results.json" if path.is_dir() else path) for path in args.report]
    _publish(runs, args.out and _new_folder(args.out))
    return 0


def _benchmark(args: argparse.Namespace) -> int:
    began, card = time.monotonic(), Card()
    prompts = read_prompts(args.prompts)
    sampled_clients = args.sampled_clients or args.clients
    cells = [
        Cell(clients, temperature, args.top_p if temperature else 1.0)
        for temperature in dict.fromkeys(args.temperature)
        for clients in dict.fromkeys(sampled_clients if temperature else args.clients)
    ]
    drafters = [_stock_drafter(model) for model in args.drafters]
    most = max(max(cell.clients) for cell in cells)
    lineup = Lineup(args.target, drafters, most, args.engine_args)
    contenders = lineup.choose(args.contenders, args.add)
    _restrict(contenders, dict(args.only))
    sizes = _size_engines(contenders, args.kv_cache_gb, card)
    out = _new_folder(args.out or Path(time.strftime("bench-%Y%m%d-%H%M%S")))
    (out / "logs").mkdir()
    results = Results(
        started=time.strftime("%Y-%m-%d %H:%M %Z"),
        command=sys.argv[1:],
        gpu=card.name(),
        packages=_packages(),
        prompts=f"{len(prompts)} from {args.prompts.name if args.prompts else 'the built-in set'}",
        workload=Workload(
            cells, args.passes, args.max_tokens, args.min_requests, args.requests_per_client
        ),
        contenders=contenders,
    )
    limits = Limits(
        began,
        args.time_limit,
        args.start_timeout,
        args.stall_timeout,
        args.side_by_side,
        args.drop_slower,
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Tournament(results, prompts, out, card, limits).run(sizes)
    except BadPrompt:  # nothing was measured, so free the folder for the corrected command
        shutil.rmtree(out / "logs")
        (out / "results.json").unlink()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    _publish([results], out)
    if results.ended == "interrupted":
        return 130
    return int(any(c.failure for c in contenders) or not results.measurements)


def _restrict(contenders: list[Contender], only: dict[str, list[tuple[int, ...]]]) -> None:
    names = [contender.name for contender in contenders]
    if unknown := sorted(only.keys() - names):
        raise ValueError(f"--only: {unknown[0]!r} is not one of {', '.join(names)}")
    for contender in contenders:
        contender.only = only.get(contender.name)


def _stock_drafter(model: str) -> StockDrafter:
    drafter = read_drafter(model)
    return StockDrafter(model, drafter.family, drafter.drafts or OPEN_DEPTH)


def _size_engines(
    contenders: list[Contender], kv_gib: float | None, card: Card
) -> dict[str, float]:
    """Give each engine its KV cache. Returns an estimate of the GiB that each then takes."""
    sizes = {contender.name: footprint_gib(contender) for contender in contenders}
    kv_bytes = int(GIB * (kv_gib or default_kv_gib(list(sizes.values()), card.free_gib())))
    for contender in contenders:
        own = contender.arguments.setdefault("kv_cache_memory_bytes", kv_bytes)
        sizes[contender.name] += own / GIB if own else float("inf")  # null: vLLM fills the card
    return sizes


def _new_folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    if taken := [
        n for n in ("results.json", "report.md", "plot.png", "logs") if (path / n).exists()
    ]:
        raise ValueError(f"{path / taken[0]} is from an earlier run; choose another --out")
    return path


def _packages() -> dict[str, str]:
    versions = {}
    for name in ("vllm-dflash", "vllm", "torch", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _publish(runs: list[Results], out: Path | None) -> None:
    text = "\n".join(map(render, runs))
    if out:
        (out / "report.md").write_text(text, encoding="utf-8")
    print(text, flush=True)
    if out:
        try:
            plot(runs, out / "plot.png")
        except ImportError:
            print("No plot without matplotlib: pip install 'vllm-dflash[plot]'", file=sys.stderr)
        print(f"Saved in {out}", file=sys.stderr)
