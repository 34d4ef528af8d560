"""The `vllm-dflash` command."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

# Each module has `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is imported.
# One that passes flags on to vLLM also has `split(argv)`, and finds them in `args.flags`.
COMMANDS = {
    "demo": ("vllm_dflash.demo", "stream a few answers, and show what speculation did"),
    "check": (
        "vllm_dflash.check",
        "say which drafter and step a target gets, and if they fit",
    ),
    "bench": ("vllm_dflash.bench.command", "measure the gain on your model, card and prompts"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="vllm-dflash", description="Adaptive speculative decoding for vLLM."
    )
    parser.add_argument("--version", action="version", version=versions())
    commands = parser.add_subparsers(dest="command", required=True)
    flags: list[str] = []
    for name, (path, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{name}: {summary}")
        if name in argv[:1]:
            module = importlib.import_module(path)
            module.add_arguments(command)
            if hasattr(module, "split"):
                argv, flags = module.split(list(argv))
    args = parser.parse_args(argv)
    if flags:
        args.flags = flags
    try:
        return module.run(args)
    except (ValueError, OSError) as error:
        print(f"vllm-dflash {args.command}: {one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def versions() -> str:
    """Ours and vLLM's, without importing it."""

    def installed(name: str) -> str:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return "not installed"

    return f"vllm-dflash {installed('vllm-dflash')} (vLLM {installed('vllm')})"


def one_line(error: Exception) -> str:
    # vLLM's configs are pydantic's, which wraps the cause in a dump of every argument.
    causes = [cause["msg"] for cause in error.errors()] if hasattr(error, "errors") else [error]
    return "; ".join(" ".join(str(c).removeprefix("Value error, ").split()) for c in causes)
