"""Time the prior at a first start, with every cache empty, and at the next. This needs a GPU:

python benchmarks/prior_time.py TARGET OUT    # writes OUT/results.json and each start's log
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from vllm_dflash.options import CACHE_VARIABLE

ENGINE = """
import sys, vllm
vllm.LLM(sys.argv[1], speculative_config={"method": "dflash_adaptive"}, max_model_len=2048,
         max_num_seqs=32, kv_cache_memory_bytes=1 << 30, gpu_memory_utilization=0.2)
"""
CACHES = CACHE_VARIABLE, "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
REPORT = re.compile(r"The prior has (\d+) of (\d+) tokens \(([\d.]+) s\)")


def start(target: str, caches: str, log: Path) -> dict[str, float]:
    env = os.environ | {name: os.path.join(caches, name) for name in CACHES}
    began = time.monotonic()
    with log.open("wb") as output:
        command = [sys.executable, "-c", ENGINE, target]
        subprocess.run(command, env=env, stdout=output, stderr=output, check=True)
    found = REPORT.search(log.read_text(encoding="utf-8", errors="replace"))
    if not found:
        sys.exit(f"The engine started with no prior: see {log}")
    return {
        "prior_tokens": int(found[1]),
        "vocabulary": int(found[2]),
        "prior_seconds": float(found[3]),
        "process_seconds": round(time.monotonic() - began, 1),
    }


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    target, out = sys.argv[1], Path(sys.argv[2])
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        starts = {name: start(target, caches, out / f"{name}.log") for name in ("first", "next")}
    results = json.dumps({"gpu": torch.cuda.get_device_name(), **starts}, indent=2)
    print(results)
    (out / "results.json").write_text(results + "\n")


if __name__ == "__main__":
    main()
