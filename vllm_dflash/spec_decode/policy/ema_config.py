"""The `ema` option: thresholds for block drafters, SGLang's slots for EAGLE."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger(f"vllm.{__name__}")  # under vLLM's handlers

NARROW = 4
LO, HI, ALPHA = 1.8, 2.6, 0.3  # for the default narrow width
# key: default, lowest, highest
SLOT_KEYS: dict[str, tuple[float, float, float]] = {
    "ema_alpha": (0.2, 0, 1),
    "update_interval": (5, 1, math.inf),
    "warmup_batches": (10, 0, math.inf),
    "up_hysteresis": (0.0, -math.inf, math.inf),
    "down_hysteresis": (-0.25, -math.inf, math.inf),
    "ceiling_coeff": (0.0, -math.inf, math.inf),
}
DEFAULT_SLOTS: dict[str, Any] = {
    "1": {"candidate_steps": [1, 3, 7]},
    "8": {"candidate_steps": [0, 1, 3], "down_hysteresis": 0},
    "32": {"candidate_steps": [0, 1], "down_hysteresis": 0},
    "64": {"candidate_steps": [0], "down_hysteresis": 0},
}


@dataclass(frozen=True)
class Thresholds:
    narrow: int
    wide: int
    lo: float
    hi: float
    alpha: float


@dataclass(frozen=True)
class Slot:
    size: int  # its smallest batch
    candidates: tuple[int, ...]  # sorted
    ema_alpha: float
    update_interval: float
    warmup_batches: float
    up_hysteresis: float
    down_hysteresis: float
    ceiling_coeff: float


def check_ema(
    ema: dict[str, Any] | None, *, block: bool, depth: int | None, widths: Sequence[int] | None
) -> int | None:
    """Refuse bad settings and warn of those without effect.

    `depth` is the most drafts in a chain, if known. For EAGLE, returns the depth that the
    drafter must reach: the largest candidate, and at least 1.
    """
    given, ema = ema, ema or {}
    if block:
        rule = read_thresholds(
            ema, depth + 1 if depth else max([NARROW, *(widths or ())]) + 1, widths
        )
        _warn_ignored([key for key in ema if key not in ("lo", "hi", "alpha")])
        if rule.hi > rule.narrow - 1:
            logger.warning(
                "ema: 'hi' is %g but the narrow width verifies %d drafts, so a request that turns "
                "narrow stays narrow.",
                rule.hi,
                rule.narrow - 1,
            )
        return None

    largest = max(slot.candidates[-1] for slot in read_slots(given))
    ignored = [key for key in ema if not _is_slot(key) and key not in SLOT_KEYS]
    for name in filter(_is_slot, ema):
        known = (*SLOT_KEYS, "candidate_steps")
        ignored += [f"{name}.{key}" for key in ema[name] if key not in known]
    _warn_ignored(ignored)
    if widths:
        logger.warning("ema: 'widths' is ignored; this drafter's widths follow 'candidate_steps'.")
    if ema and depth is not None and largest > depth:
        logger.warning("ema: 'candidate_steps' are capped at the drafter's depth, %d.", depth)
    return max(largest, 1)


def read_thresholds(ema: Mapping[str, Any], full: int, widths: Sequence[int] | None) -> Thresholds:
    """`widths` holds the narrow width, and perhaps a wide one in place of `full`."""
    chosen = sorted(set(widths or [min(NARROW, full - 1)]))
    narrow, wide = chosen[0], min(chosen[-1], full) if len(chosen) > 1 else full
    if len(chosen) > 2 or not 1 < narrow < wide:
        raise ValueError(
            f"policy 'ema' needs a narrow width above 1 and below the full width of {full}: "
            f"'widths' is [narrow] or [narrow, wide], got {chosen}."
        )
    scale = (narrow - 1) / (NARROW - 1)
    lo = _number(ema, "lo", "ema", LO * scale, 0, math.inf)
    hi = _number(ema, "hi", "ema", HI * scale, 0, math.inf)
    if lo > hi:
        raise ValueError(f"ema: 'lo' ({lo:g}) must not be above 'hi' ({hi:g}).")
    return Thresholds(narrow, wide, lo, hi, _number(ema, "alpha", "ema", ALPHA, 0, 1))


def read_slots(ema: Mapping[str, Any] | None, depth: int | None = None) -> list[Slot]:
    """The slots by batch size, with candidates capped at `depth`."""
    ema = DEFAULT_SLOTS if ema is None else ema
    shared = {key: _number(ema, key, "ema", *spec) for key, spec in SLOT_KEYS.items()}
    slots: dict[int, Slot] = {}
    for name in filter(_is_slot, ema):
        where, body = f"ema slot '{name}'", ema[name]
        if int(name) in slots:
            raise ValueError(f"{where}: another slot has the same batch size.")
        steps = body.get("candidate_steps") if isinstance(body, Mapping) else None
        if not (
            isinstance(steps, list | tuple)
            and steps
            and all(type(step) is int and step >= 0 for step in steps)
        ):
            raise ValueError(
                f"{where} needs 'candidate_steps', a non-empty list of integers from 0 up; "
                f"got {body!r}."
            )
        candidates = {step if depth is None else min(step, depth) for step in steps}
        values = {
            key: _number(body, key, where, shared[key], *spec[1:])
            for key, spec in SLOT_KEYS.items()
        }
        slots[int(name)] = Slot(int(name), tuple(sorted(candidates)), **values)
    if not slots:
        raise ValueError(
            'ema needs at least one slot, such as {"1": {"candidate_steps": [1, 3, 7]}}; '
            f"got the keys {list(ema)}."
        )
    return [slots[size] for size in sorted(slots)]


def _is_slot(key: object) -> bool:
    return str(key).isdecimal()


def _number(
    source: Mapping[str, Any], key: str, where: str, default: float, lowest: float, highest: float
) -> float:
    value = source.get(key, default)
    whole = key in ("update_interval", "warmup_batches")
    if (
        type(value) not in (int, float)
        or not (-1e18 < value < 1e18 and lowest <= value <= highest)
        or (whole and value % 1)
    ):
        allowed = "an integer" if whole else "a number"
        allowed += f" from {lowest}" if lowest > -math.inf else ""
        allowed += f" to {highest}" if highest < math.inf else ""
        raise ValueError(f"{where}: '{key}' must be {allowed}, got {value!r}.")
    return value


def _warn_ignored(keys: list[str]) -> None:
    if keys:
        logger.warning("ema: ignoring %s, unknown for this drafter.", ", ".join(map(repr, keys)))
