"""Step times and cache capacity at Qwen3.5-4B's shape, beside stock vLLM, on one 80 GB card.

python benchmarks/delta_net_shape.py OUT             # writes OUT/results.json and each engine's log
python benchmarks/delta_net_shape.py OUT --kernels   # only our kernels, with no engine

The weights are random and the drafter has the shape of z-lab's, so nothing is downloaded and
acceptance means nothing: these are times of steps, not of tokens.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import sys
import time
from pathlib import Path

import delta_net_engine

GIB, LENGTH = 1 << 30, 4096
SHARED = {
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
ROPE = {"rope_type": "default", "rope_theta": 1e7}
MROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
TEXT = SHARED | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_parameters": ROPE | MROPE,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}
TARGET = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": TEXT,
    "vision_config": {"depth": 1, "out_hidden_size": 2560},  # never loaded
    "tie_word_embeddings": True,
}
DRAFTER = SHARED | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "use_sliding_window": True,
    "sliding_window": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": ROPE,
    "num_target_layers": 32,
    "dflash_config": {
        "block_size": 16,
        "mask_token_id": 248077,
        "target_layer_ids": list(range(1, 32, 4)),
    },
}

# By engine: its method, drafts, GiB of cache, and (clients, rows a request) of each step to time.
ENGINES = {
    "stock 7, replayssm": ("dflash", 7, 4.5, [(32, 8)]),
    "ours": ("dflash_adaptive", 15, 13, [(1, 32), (1, 16), (32, 16), (32, 8), (128, 1)]),
    "plain": (None, 0, 10, [(1, 1), (32, 1), (128, 1)]),
    "stock 15": ("dflash", 15, 38, [(1, 16), (32, 16)]),
}
LATE = ("plain", "stock 15")  # these start too, but get their caches once the others have gone
# A row of the table: our figure, whose it is divided by and which, and the bound on that ratio.
TABLE = [
    ("requests_per_gib", "stock 15", "requests_per_gib", ">=", 2.7),
    ("requests_per_gib", "stock 7, replayssm", "requests_per_gib", ">=", 1.0),
    ("ms 1x32", "stock 15", "ms 1x16", "<=", 1.1),
    ("ms 32x16", "stock 15", "ms 32x16", "<=", 0.75),
    ("ms 32x8", "stock 7, replayssm", "ms 32x8", "<=", 1.0),
    ("ms 128x1", "plain", "ms 128x1", "<=", 1.03),
]


def engine_arguments(name: str, out: Path, prefix_caching: bool) -> dict:
    method, drafts, gib, steps = ENGINES[name]
    clients, tokens = (sorted({n for n, _ in steps}), sorted({n * rows for n, rows in steps}))
    arguments = {
        "model": str(out / "target"),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "additional_config": {"gdn_prefill_backend": "triton"},
        "enable_prefix_caching": prefix_caching,
        "use_replayssm": "replayssm" in name,
        "max_model_len": LENGTH,
        "max_num_seqs": clients[-1],
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": int(gib * GIB),
        "gpu_memory_utilization": 0.04,  # vLLM wants this much free even with the size given
        # Graphs of the timed steps only, for a shorter start.
        "compilation_config": {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": tokens,
        },
    }
    if method:
        spec = {"method": method, "model": str(out / "drafter"), "num_speculative_tokens": drafts}
        arguments["speculative_config"] = spec
    if name == "ours":
        spec["speculator_options"] = {"policy": "fixed", "tree": 31}
        arguments["compilation_config"] = {
            "prefill_cudagraph_capture_token_sizes": tokens,
            "decode_cudagraph_capture_request_sizes": clients,
        }
    return arguments


class Engine:
    """One engine's process. Once it has failed, its calls do nothing."""

    def __init__(self, name: str, args: argparse.Namespace, deadline: float) -> None:
        self.name, self.deadline, self.results = name, deadline, {}
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        log = args.out / f"{re.sub(r'[ ,]+', '-', name)}.log"
        arguments = engine_arguments(name, args.out, args.prefix_caching)
        self.process = context.Process(
            target=delta_net_engine.serve, args=(theirs, log, arguments, name in LATE), daemon=True
        )
        self.process.start()
        theirs.close()

    def hear(self, spare: float = 0) -> None:
        """Wait for its next results, but leave `spare` seconds for what follows."""
        if "error" in self.results:
            return
        try:
            heard = self.pipe.poll(max(self.deadline - spare - time.monotonic(), 0))
            self.results |= self.pipe.recv() if heard else {"error": "out of time"}
        except (EOFError, OSError):
            self.results["error"] = "its process ended"
        if "error" in self.results:
            self.stop()

    def tell(self, *request: object) -> None:
        with contextlib.suppress(OSError):  # `hear` reports a process that has ended
            self.pipe.send(request)

    def measure(self, profile: bool) -> None:
        for clients, rows in ENGINES[self.name][-1]:
            self.tell(clients, rows, profile)
            self.hear()
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def compare(results: dict) -> list[dict]:
    rows = []
    for figure, other, theirs, sign, bound in TABLE:
        ours, base = results.get("ours", {}).get(figure), results.get(other, {}).get(theirs)
        row = {"figure": figure, "ours": ours, "against": f"{other}: {theirs}", "theirs": base}
        if ours and base:
            met = ours / base >= bound if sign == ">=" else ours / base <= bound
            row |= {"ratio": round(ours / base, 3), "met": met}
        rows.append(row | {"target": f"{sign} {bound}"})
    return rows


def run_engines(args: argparse.Namespace) -> bool:
    for name, config in ("target", TARGET), ("drafter", DRAFTER):
        (args.out / name).mkdir(exist_ok=True)
        (args.out / name / "config.json").write_text(json.dumps(config, indent=2))
    deadline = time.monotonic() + args.seconds
    engines = [Engine(name, args, deadline) for name in ENGINES if name in args.engines]
    results = {engine.name: engine.results for engine in engines}
    try:
        for engine in engines:  # nothing is timed until the card is quiet
            engine.hear(spare=args.seconds / 8)
        late = [engine for engine in engines if engine.name in LATE]
        for engine in engines:
            if engine not in late:
                engine.measure(args.profile)
        for engine in late:
            engine.tell("go on")
        for engine in late:
            engine.hear(spare=args.seconds / 20)
        for engine in late:
            engine.measure(args.profile)
    finally:
        for engine in engines:
            engine.stop()
        report = {"prefix_caching": args.prefix_caching, "table": compare(results)}
        (args.out / "results.json").write_text(json.dumps(report | {"engines": results}, indent=2))
    for name, found in results.items():
        print(name, {key: value for key, value in found.items() if not isinstance(value, dict)})
    print(*compare(results), sep="\n")
    return not any("error" in found for found in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--kernels", action="store_true", help="writes OUT/kernels.json")
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--prefix-caching", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also list each step's kernels")
    parser.add_argument("--seconds", type=float, default=290, help="then report what there is")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.kernels:
        import delta_net_kernels

        (args.out / "kernels.json").write_text(json.dumps(delta_net_kernels.run(), indent=2))
    elif not run_engines(args):
        sys.exit("An engine failed, so the results are partial. Its log is beside them.")


if __name__ == "__main__":
    main()
