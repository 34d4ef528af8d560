"""`vllm-dflash check`: which drafter a target would get, and whether the two fit."""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_dflash.checkpoints import Drafter

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_WEIGHTS = {
    "checked": "every name and shape is as the config implies",
    "unchecked": "not checked",
    "absent": "none found; only --load-format dummy can start",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a hub name or a folder")
    parser.add_argument(
        "drafter", metavar="DRAFTER", nargs="?", help="default: the one that serving would pick"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let the target's config class run"
    )


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm_dflash.model_executor.config.choice import Chooser

    try:
        target, named, config = _read_target(args)
        _show("target", f"{target} ({', '.join(config.architectures or ())})")
        choice = Chooser(target, config, download=False).choose(named)
    except ValueError as error:
        return _fail(str(error))

    drafter = choice.drafter
    if drafter is None:
        _show("drafter", f"{choice.origin}; text is copied from each request instead")
    else:
        _show("drafter", f"{choice.model or target} ({choice.origin})")
        for label, value in _facts(drafter):
            _show(label, value)
    if choice.warning:
        return _fail(choice.warning)
    if drafter and (drafter.block or drafter.family == "eagle3") and not _has_taps(config):
        return _fail(f"vLLM's {config.architectures[0]} cannot hand hidden states to a drafter.")
    if drafter and drafter.weights == "absent":
        return _fail("The drafter's config fits, but it has no *.safetensors or pytorch_model.bin.")
    _show("result", "the pair fits" if drafter else "ready to serve")
    return 0


def _read_target(args: argparse.Namespace) -> tuple[str, str | None, "PreTrainedConfig"]:
    """The target, the drafter if one is named, and the target's config."""
    from vllm.transformers_utils.config import get_config, maybe_override_with_speculators

    from vllm_dflash.checkpoints.files import read_json

    try:
        target, named = args.target, args.drafter
        # First with our own reader, which fails at once and says why.
        if not os.path.isfile(os.path.join(target, "params.json")):  # Mistral's format
            read_json(target, "config.json")
        if named is None:  # a speculators checkpoint names its own target
            target, _, found = maybe_override_with_speculators(target, None, False)
            named = found and found["model"]
        return target, named, get_config(target, args.trust_remote_code)
    except Exception as error:  # transformers and the hub raise errors of many kinds
        raise ValueError(f"Cannot read the target {args.target!r}: {error}") from error


def _facts(drafter: Drafter) -> Iterator[tuple[str, str]]:
    yield "family", drafter.family
    if drafter.block and drafter.drafts:
        size = drafter.drafts + (not drafter.sample_from_anchor)
        yield "block", f"{size} positions, {drafter.drafts} drafts"
    if drafter.taps:
        layers = ", ".join(str(tap - 1) if tap else "embedding" for tap in drafter.taps)
        yield "taps", f"outputs of layers {layers}"
    elif drafter.family == "eagle3":
        yield "taps", "the target's default three layers"
    elif not drafter.block:
        yield "taps", "the target's last hidden state"
    if drafter.markov_head:
        confidence = "with" if drafter.confidence_head else "no"
        head = f"{drafter.markov_head} Markov head of rank {drafter.markov_rank}"
        yield "heads", f"{head}, {confidence} confidence head"
    if drafter.draft_vocab_size < drafter.vocab_size:
        yield "vocabulary", f"{drafter.draft_vocab_size} of {drafter.vocab_size} tokens"
    yield "weights", _WEIGHTS[drafter.weights]
    if drafter.foreign:
        yield "note", f"vLLM's own speculator drafts: {drafter.foreign}"


def _has_taps(config: "PreTrainedConfig") -> bool:
    """False only if vLLM's class for the target is known to lack them."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.interfaces import supports_eagle3

    if config.model_type.startswith("lfm2"):  # our classes add them
        return True
    model = ModelRegistry._try_load_model_cls((config.architectures or [""])[0])
    return model is None or supports_eagle3(model)


def _show(label: str, value: str) -> None:
    print(f"{label:<11}{_printable(value)}", flush=True)


def _fail(reason: str) -> int:
    print(f"{'problem':<11}{_printable(reason)}", file=sys.stderr)
    return 1


def _printable(text: str) -> str:
    """Names come from other people's files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
