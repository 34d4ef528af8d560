"""Compiles recorded launches for a card that need not be there: `python -m` CARD FILE...

Prints a line of JSON for each. It needs a process in which Triton does not interpret.
"""

import importlib
import json
import sys
from types import SimpleNamespace

import torch

# Triton's target, and the most shared memory that one program may have, in KiB.
CARDS = {
    "sm80": (("cuda", 80, 32), 163),
    "sm89": (("cuda", 89, 32), 99),
    "sm90": (("cuda", 90, 32), 227),
    "sm100": (("cuda", 100, 32), 227),
    "sm120": (("cuda", 120, 32), 99),
    "gfx942": (("hip", "gfx942", 64), 64),
}
HOPPER_ONLY = {"_score"}  # sparse attention takes the fallback on the others


def read(files):
    """Each launch is its kernel's module and name, then its arguments and options by name."""
    return [each for file in files for each in torch.load(file, weights_only=False)]


def is_constant(name):
    return name.isupper() or name in ("num_warps", "num_stages")


def fitted(card, name, arguments):
    """The launch's arguments as its caller would give them on this card."""
    from vllm_dflash.spec_decode.kernels.attention.latent import tuning as latent
    from vllm_dflash.spec_decode.kernels.attention.tuning import Tuning, within

    (backend, arch, _), kib = CARDS[card]
    if "EARLY" in arguments and (backend != "cuda" or arch < 90):
        arguments["EARLY"] = False
        del arguments["launch_pdl"]
    if name == "_attend":
        sizes = arguments["K_BLOCK"] + arguments["K_TAIL"] + arguments["V_BLOCK"]
        head_bytes = sizes * arguments["out"].element_size() // 2
        asked = Tuning(arguments["BLOCK_M"], arguments["BLOCK_N"], 0, 0, arguments["num_stages"], 0)
        cut = within(kib << 10, asked, head_bytes, amd=backend == "hip")
        arguments |= dict(BLOCK_M=cut.block_m, BLOCK_N=cut.block_n, num_stages=cut.stages)
    if name == "_attend_latent":
        tile = arguments["BLOCK_M"], arguments["BLOCK_N"]
        asked = Tuning(*tile, 0, arguments["num_warps"], arguments["num_stages"], 0)
        cut = latent.within(kib << 10, asked, 2, arch if backend == "cuda" else None)
        arguments |= dict(BLOCK_N=cut.block_n, num_warps=cut.warps, num_stages=cut.stages)
    e4m3 = {"sm80": torch.uint8, "gfx942": torch.float8_e4m3fnuz}.get(card, torch.float8_e4m3fn)
    return {
        key: value.view(e4m3) if getattr(value, "dtype", None) == torch.float8_e4m3fn else value
        for key, value in arguments.items()
    }


def main(card, *files):
    import triton
    from triton.backends.compiler import GPUTarget

    launches = [each for each in read(files) if card == "sm90" or each[1] not in HOPPER_ONLY]
    kernels = [getattr(importlib.import_module(module), name) for module, name, *_ in launches]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget(*CARDS[card][0]),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    for kernel, (_, name, recorded) in zip(kernels, launches, strict=True):
        arguments = fitted(card, name, recorded)
        constants = {key: value for key, value in arguments.items() if is_constant(key)}
        result = dict(name=name, constants=str(constants))
        try:
            compiled = kernel.run(grid=(1,), warmup=True, **arguments)
            result["shared"] = compiled.metadata.shared
            result["tensor_columns"] = getattr(compiled.metadata, "tmem_size", None) or 0
        except Exception as error:
            result["error"] = f"{error}\n{error.__cause__ or ''}"
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
