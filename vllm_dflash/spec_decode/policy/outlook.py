"""Gains and costs at one load, frozen so that each step can be sized in a few microseconds."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vllm_dflash.spec_decode.policy.cost import Costs, Path
from vllm_dflash.spec_decode.policy.menu import PLAIN, Menu, Way

STICKY = 1.005  # the favour shown to the rows in use
GRID = [2**power for power in range(18)]  # token counts at which uniform steps are priced


class Step(NamedTuple):
    way: Way
    width: int
    rows: int
    tokens: float  # expected, per request
    ms: float  # hoped for
    expected_ms: float

    @property
    def rate(self) -> float:
        return self.tokens / self.ms


class Outlook:
    def __init__(
        self,
        menu: Menu,
        costs: Costs,
        budgets: np.ndarray,
        curve: Callable[[Way, int, int], np.ndarray],
        requests: int,
        context: int,
        window: int | None,
        usual_rows: int,
    ) -> None:
        self.menu, self.costs, self.budgets, self.curve = menu, costs, budgets, curve
        self.requests, self.context, self.window = requests, context, window
        self.usual_rows = usual_rows
        self.sizes = np.array(menu.limits.token_sizes)
        self.draft_ms: dict[Way, np.ndarray] = {}
        self.verify_ms: dict[tuple[object, ...], tuple[np.ndarray, np.ndarray]] = {}
        self.tables: dict[tuple[Way, Path], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def best(
        self,
        way: Way,
        path: Path,
        requests: int,
        prefill: int,
        widest: int,
        price: float | None = None,
        least: int = 0,
    ) -> Step | None:
        """The best step drafted this way, with `least` drafts if it can; None if none is allowed.

        Best is the most tokens per millisecond or, given the `price` of a millisecond in tokens
        per request, the most profit.
        """
        rows = self._rows(way, path, requests, prefill, widest)
        if not rows:
            return None
        rows = rows[min(bisect_left(rows, requests + least), len(rows) - 1) :]
        counts = np.array(rows)
        grid, ms, curve = self.tables.get((way, path)) or self._tabulate(way, path)
        if path is Path.RAGGED:
            ms = ms[:, grid.searchsorted(counts + prefill)]
        else:
            ms = np.array([np.interp(counts + prefill, grid, times) for times in ms])
        tokens = 1 + np.interp(counts / requests - 1, self.budgets, curve)
        score = tokens / ms[1] if price is None else tokens - price * ms[1]
        if price is None and self.usual_rows in rows:
            score[rows.index(self.usual_rows)] *= STICKY
        index = score.argmax()
        width = widest if path is Path.RAGGED else rows[index] // requests
        expected, hoped = ms[:, index].tolist()
        return Step(way, width, rows[index], float(tokens[index]), hoped, expected)

    def _rows(self, way: Way, path: Path, requests: int, prefill: int, widest: int) -> list[int]:
        """The row counts worth a look, in rising order."""
        menu, limits = self.menu, self.menu.limits
        if way == PLAIN:
            return [requests]
        if path is not Path.RAGGED:
            allowed = [width for width, most in menu.widths.items() if requests <= most]
            return [requests * width for width in allowed if 1 < width <= widest]
        sizes = limits.token_sizes
        room = min(sizes[-1], limits.tree_tokens) if way.tree else sizes[-1]
        if widths := menu.tree_widths if way.tree else menu.given:
            widest = min(widest, (room - prefill) // requests)
            return [requests * width for width in widths if 1 < width <= widest]
        # Padding costs as much as drafts, so fill a size.
        most = min(requests * widest + prefill, room)
        filled = sizes[bisect_right(sizes, requests + prefill) : bisect_left(sizes, most)]
        return [size - prefill for size in (*filled, most) if size - prefill > requests]

    def _tabulate(self, way: Way, path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Token counts, the step's time at each, and the acceptance curve."""
        costs, requests, ragged = self.costs, self.requests, path is Path.RAGGED
        kind = path, way.tree, way.depth > 0, way.copy
        if kind not in self.verify_ms:
            grid = self.sizes
            if not ragged:
                grid = np.array(sorted({*(requests * w for w in self.menu.widths), *GRID}))
            self.verify_ms[kind] = grid, costs.verify_ms(way, path, grid, requests, self.context)
        grid, ms = self.verify_ms[kind]
        if way.depth:
            if way not in self.draft_ms:
                ways = [way, *(other for other in self.menu.ways(requests, ragged) if other.depth)]
                times = costs.draft_ms(ways, requests, self.context, self.window)
                self.draft_ms.update(zip(ways, times.T[:, :, None], strict=True))
            ms = ms + self.draft_ms[way]
        ms = costs.host.step_ms(costs.host_key(way, path, requests), ms)
        curve = self.curve(way, self.menu.widest(way, requests) - 1, requests if ragged else 1)
        self.tables[way, path] = grid, ms, curve
        return grid, ms, curve
