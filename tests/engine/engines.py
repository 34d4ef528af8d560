"""Settings that keep an engine quick to start, and a way to get many verdicts from one."""

import traceback

import pytest

from tests.engine import shortcuts
from tests.support import EMULATED, scheduler, start

TOKEN_SIZES, REQUEST_SIZES = ([4, 12, 24, 48], [4]) if EMULATED else ([4, 16, 48], [1, 4])


def launch(*args, graphs=True, compiled=False, **kwargs):
    """`start`, with few graphs. A step of 49 to 64 tokens is too large for any of them."""
    if EMULATED:
        shortcuts.hasten_sampler()
    compilation = dict(
        prefill_cudagraph_capture_token_sizes=TOKEN_SIZES,
        decode_cudagraph_capture_request_sizes=REQUEST_SIZES,
    )
    if not compiled:
        compilation |= dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")
    small = dict(max_model_len=128, max_num_batched_tokens=64, block_size=16)
    small |= dict(compilation_config=compilation) if graphs else dict(enforce_eager=True)
    return start(*args, **small | kwargs)


def run_checks(llm, *checks):
    """Run them all, even after one fails. Each is a function of the engine and its arguments."""
    failures = []
    for check in checks:
        function, *arguments = check if isinstance(check, tuple) else (check,)
        try:
            function(llm, *arguments)
        except AssertionError:
            failures.append(f"--- {function.__name__}\n{traceback.format_exc()}")
            llm.llm_engine.abort_request(list(scheduler(llm).requests), internal=True)
        except Exception:  # the engine may be broken
            failures.append(f"--- {function.__name__}\n{traceback.format_exc()}")
            break
    if failures:
        pytest.fail("\n".join(failures))
