"""The first lines of a report: should the user switch, what for, and at what cost?"""

import json
import shlex
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from vllm_dflash.bench.records import Cell, Contender, Measurement, Results
from vllm_dflash.bench.reporting.summary import Row, best_stock_for, plain_for, rows_of
from vllm_dflash.bench.reporting.text import escaped

# Ratios between these count as a tie, since passes differ by a few percent.
LOSS = 0.97
GAIN = 1.05
GIB = 2**30


class Comparison(NamedTuple):
    cell: Cell
    ours: Row
    best: Row  # best stock, which may be plain decoding or the server
    today: Row  # the server's speculation if it has any, or else plain decoding, or else `best`


def verdict(results: Results) -> list[str]:
    """Paragraphs of Markdown. None unless the run sets our method beside a rival."""
    ours = [c for c in results.contenders if c.kind == "ours" and not c.current]
    if not ours:
        return []
    subject = min(ours, key=lambda contender: contender.name.partition("@")[0] != "ours")
    if subject.failure:
        return [f"## Verdict: do not switch, as {escaped(subject.name)} failed"]
    cells = [c for cell in results.workload.cells if (c := _compare(results, cell, subject))]
    if not cells:
        return []
    decision, choice = _decide(cells)
    lines = _gains(cells, "best stock", lambda c: c.best)
    if any(c.today is not c.best for c in cells):
        known = [c for c in cells if c.today.contender.current or c.today.contender.kind == "plain"]
        lines += _gains(known, _names([c.today for c in known]), lambda c: c.today)
    lines += [_latency(cells), _cache_cost(subject, cells[0].today.contender)]
    if subject.startup and subject.startup.drafter:
        drafters = [
            c.startup.drafter for c in results.contenders if c.kind == "stock" and c.startup
        ]
        unmatched = " No stock contender ran it." * (subject.startup.drafter not in drafters)
        lines.append(f"Drafter: {subject.startup.drafter}.{unmatched}")
    if failed := [c.name for c in results.contenders if c.failure and c.kind != "ours"]:
        lines.append(f"Best stock may be faster than this, as {', '.join(failed)} failed.")
    if results.ended != "complete":
        lines.append("The run ended early, so these are only the cells that ran.")
    setting = "    --speculative-config " + shlex.quote(json.dumps(choice.spec))
    return [
        f"## Verdict: {decision if results.gpu else 'none without a GPU'}",
        "\n".join(f"- {escaped(line)}" for line in lines if line),
        *([f"The setting of {escaped(choice.name)}:", setting] if choice.spec else []),
    ]


def _compare(results: Results, cell: Cell, subject: Contender) -> Comparison | None:
    rows = rows_of(results, cell)
    ours = next((row for row in rows if row.contender is subject), None)
    if ours is None or (best := best_stock_for(ours, rows)) is None:
        return None
    server = next((row for row in rows if row.contender.current), None)
    return Comparison(cell, ours, best, server or plain_for(ours, rows) or best)


def _decide(cells: list[Comparison]) -> tuple[str, Contender]:
    """In words, and the contender whose setting to use."""
    ratios = [c.ours.speed / c.best.speed for c in cells]
    if max(ratios) < GAIN:
        name = Counter(c.best.contender.name for c in cells).most_common(1)[0][0]
        rival = next(c.best.contender for c in cells if c.best.contender.name == name)
        return f"do not switch, as {escaped(name)} is about as fast or faster", rival
    slower = [str(c.cell) for c, ratio in zip(cells, ratios, strict=True) if ratio < LOSS]
    unless = f", unless your usual load is {escaped(' or '.join(slower))}" * bool(slower)
    return f"switch{unless}", cells[0].ours.contender


def _gains(cells: list[Comparison], label: str, rival: Callable[[Comparison], Row]) -> list[str]:
    """A line for each kind of traffic."""
    kinds: dict[str, list[str]] = {}
    for each in cells:
        load = ":".join(map(str, each.cell.clients))
        gains = kinds.setdefault(each.cell.kind, [])
        unit = "" if gains else " client" + "s" * (load != "1")
        gains.append(f"{each.ours.speed / rival(each).speed:.2f}× at {load}{unit}")
    return [
        f"Tokens/s over {label}{f' ({kind})' * bool(kind)}: {', '.join(gains)}."
        for kind, gains in kinds.items()
    ]


def _names(rows: list[Row]) -> str:
    return " or ".join(dict.fromkeys(row.contender.name for row in rows))


def _latency(cells: list[Comparison]) -> str:
    def span(read: Callable[[Measurement], float | None]) -> str:
        pairs = [(c.ours.median(read), c.today.median(read)) for c in cells]
        ratios = [ours / theirs for ours, theirs in pairs if ours and theirs]
        ends = [f"{end(ratios):.2f}×" for end in (min, max) if ratios]
        return " to ".join(dict.fromkeys(ends)) or "an unknown share of"

    return (
        f"Latency, beside {_names([c.today for c in cells])}: "
        f"{span(lambda m: m.timing.token_ms_median)} the time per token, and "
        f"{span(lambda m: m.timing.first_token_ms_median)} the time to the first token."
    )


def _cache_cost(ours: Contender, other: Contender) -> str:
    """Each engine has a cache of a fixed size here. A server's gets whatever memory is left."""
    mine = _memory(ours)
    theirs = _memory(other)
    if not (mine and theirs):
        return ""
    text = f"Cache, beside {other.name}: a GiB holds {mine[0] / theirs[0]:.0%} as many tokens"
    if mine[1] is None or theirs[1] is None:
        return f"{text}."
    extra = mine[1] - theirs[1]
    return f"{text}, and {abs(extra):.1f} GiB {'less' if extra > 0 else 'more'} is left for it."


def _memory(contender: Contender) -> tuple[float, float | None] | None:
    """The tokens in a GiB of its cache, and the GiB that it takes outside the cache."""
    startup = contender.startup
    size = contender.arguments.get("kv_cache_memory_bytes")
    if not (startup and startup.kv_tokens and size):
        return None
    return startup.kv_tokens / size * GIB, startup.total_gib and startup.total_gib - size / GIB
