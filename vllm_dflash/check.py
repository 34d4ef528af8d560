"""`vllm-dflash check`: which drafter a target would get, and whether the two fit."""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_dflash.checkpoints import Drafter
from vllm_dflash.options import METHOD
from vllm_dflash.settings import ATTRIBUTE

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import ModelConfig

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
    from vllm.config import ParallelConfig

    from vllm_dflash.model_executor.config.resolve import DELEGATION
    from vllm_dflash.model_executor.config.selection import one_line, selection_of

    try:
        engine, target = _read_target(args)
    except Exception as error:  # transformers and the hub raise errors of many kinds
        return _fail(f"Cannot read the target {args.target!r}: {one_line(error)}")
    _show("target", f"{engine.model} ({', '.join(target.architectures)})")
    try:  # as serving does, up to the point where it needs a GPU or downloads weights
        spec = engine.create_speculative_config(target, ParallelConfig())
    except ValueError as error:
        return _fail(one_line(error))

    selection = selection_of(spec)
    choice = selection.choice
    assert choice is not None
    drafter = choice.drafter
    if drafter is None:
        _show("drafter", f"{choice.origin}; text is copied from each request instead")
    else:
        _show("drafter", f"{choice.model or engine.model} ({choice.origin})")
        for label, value in _facts(drafter):
            _show(label, value)
    if getattr(spec, ATTRIBUTE).delegated:
        _show("note", f"vLLM's own speculator drafts: {getattr(spec, DELEGATION)}")
    if (length := spec.speculator_config.max_model_len) and length < target.max_model_len:
        _show("note", f"the drafter shortens max_model_len from {target.max_model_len} to {length}")
    if selection.skipped:
        return _fail(" ".join(["Serving would start, but skip a drafter.", *selection.skipped]))
    if drafter and drafter.weights == "absent":
        return _fail("The drafter's config fits, but it has no *.safetensors or pytorch_model.bin.")
    _show("result", "the pair fits" if drafter else "ready to serve")
    return 0


def _read_target(args: argparse.Namespace) -> tuple["EngineArgs", "ModelConfig"]:
    """The arguments that serving would be given, and the target's config."""
    from vllm import EngineArgs, envs
    from vllm.transformers_utils import config
    from vllm.transformers_utils.utils import is_cloud_storage

    from vllm_dflash.checkpoints.files import read_json

    remote = is_cloud_storage(args.target)
    if not (remote or envs.VLLM_USE_MODELSCOPE):  # our own reader fails at once, and says why
        try:
            read_json(args.target, "config.json")
        except FileNotFoundError as error:
            try:
                read_json(args.target, "params.json")  # Mistral's format
            except FileNotFoundError:
                raise error from None
    engine = EngineArgs(
        args.target,
        trust_remote_code=args.trust_remote_code,
        speculative_config={"method": METHOD, "model": args.drafter},
    )
    if not remote:  # a speculators checkpoint names its own target
        engine.model, engine.tokenizer, engine.speculative_config = (
            config.maybe_override_with_speculators(
                engine.model, None, False, vllm_speculative_config=engine.speculative_config
            )
        )
    return engine, engine.create_model_config()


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


def _show(label: str, value: str) -> None:
    print(f"{label:<11}{_printable(value)}", flush=True)


def _fail(reason: str) -> int:
    print(f"{'problem':<11}{_printable(reason)}", file=sys.stderr)
    return 1


def _printable(text: str) -> str:
    """Names come from other people's files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
