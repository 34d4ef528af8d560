"""Compiles slow kernels on other cores while an engine starts.

Start-up runs everything once on an empty batch, so that its kernels are compiled before capture.
Most have no work on such a batch, so a launch need not wait: it starts its compile and is skipped.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from vllm_dflash.compat import triton

Kernel = TypeVar("Kernel")


class BackgroundCompiler:
    def __init__(self, threads: int) -> None:
        """With one thread, every kernel compiles and runs as usual."""
        self.enabled = threads > 1
        self.kernels: dict[int, Any] = {}  # futures, which wait for their kernel when used
        # Triton's mode is entered in a context of its own, so that no other kernel meets it.
        self.context = Context()
        if self.enabled:
            self.context.run(triton.AsyncCompileMode(ThreadPoolExecutor(threads)).__enter__)

    @contextmanager
    def empty_batch(self) -> Iterator[None]:
        """While open, a `skippable` kernel only compiles."""
        token = _COMPILER.set(self if self.enabled else None)
        try:
            yield
        finally:
            _COMPILER.reset(token)

    def start(self, kernel: Any, **arguments: Any) -> None:
        """Compile any kernel ahead. Its first launch waits for that."""
        self.context.run(kernel.warmup, grid=(1,), **arguments)

    def finish(self) -> None:
        """Wait for every kernel, and load it."""
        while self.kernels:
            self.kernels.popitem()[1]._init_handles()


_COMPILER: ContextVar[BackgroundCompiler | None] = ContextVar("compiler", default=None)


def skippable(kernel: Kernel) -> Kernel:
    """Goes above `triton.jit`, on a kernel that writes no index or count for an empty batch."""
    jit: Any = kernel

    def run(*args: Any, warmup: bool, **kwargs: Any) -> Any:
        launch = type(jit).run
        if (compiler := _COMPILER.get()) is None:
            return launch(jit, *args, warmup=warmup, **kwargs)
        compiled = compiler.context.run(launch, jit, *args, warmup=True, **kwargs)
        if compiled is not None:  # the emulator compiles nothing
            compiler.kernels[id(compiled)] = compiled
        return None

    jit.run = run
    return kernel
