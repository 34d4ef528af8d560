"""Run test bodies in child processes, and report their failures in the parent."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import sys
import traceback

import cloudpickle
import psutil
import pytest

from tests.support import bounds
from vllm_dflash import emulator

TIMEOUT_S = 900
PRELOAD = [  # what every engine imports as it starts
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "vllm.compilation.backends",
    "vllm.v1.worker.gpu.model_runner",
    "vllm_dflash.emulator.worker",
]
running = []


class Job(functools.partial):
    """Travels by value: a decorated test cannot be imported by its name."""

    def __reduce__(self):
        return cloudpickle.loads, (
            cloudpickle.dumps(functools.partial(self.func, *self.args, **self.keywords)),
        )


def attempt(job, *args):
    """The job's result, and its outcome as (name of a pytest function, its message) or None."""
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True, file=sys.__stderr__)
    try:
        return job(*args), None
    except pytest.skip.Exception as skipped:
        return None, ("skip", str(skipped))
    except BaseException:
        return None, ("fail", traceback.format_exc())
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        sys.stderr.flush()


def serve(pipe, parents_end, first):
    parents_end.close()
    gc.freeze()  # or each collection would walk, and so copy, all that the parent holds
    state, outcome = attempt(first)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(outcome)
            _, outcome = attempt(pipe.recv(), state)


@functools.cache
def preload():
    gc.disable()
    for module in PRELOAD:
        importlib.import_module(module)
    bounds.install()
    gc.freeze()
    gc.unfreeze = lambda: None  # vLLM thaws everything after capturing graphs
    gc.enable()


class Child:
    """Runs `first`, then any number of jobs, each of which is given what `first` returned."""

    def __init__(self, first):
        if emulator.enabled():  # import once, then fork; CUDA does not survive a fork
            preload()
        context = multiprocessing.get_context("fork" if emulator.enabled() else "spawn")
        self.pipe, childs_end = context.Pipe()
        self.process = context.Process(target=serve, args=(childs_end, self.pipe, first))
        self.process.start()
        childs_end.close()
        running.append(self)

    def run(self, job):
        self.pipe.send(job)
        self.wait()

    def wait(self):
        __tracebackhide__ = True
        while not self.pipe.poll(1) and self.process.is_alive():
            pass  # ranks inherit the pipe, so it may stay open after the child has died
        outcome = "fail", "the child process died or timed out: see its output"
        with contextlib.suppress(EOFError):
            outcome = self.pipe.recv() if self.pipe.poll() else outcome
        if outcome is not None:
            kind, message = outcome
            pytest.skip(message) if kind == "skip" else pytest.fail(message, pytrace=False)

    def stop(self):
        if self.process.is_alive():
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.kill()
        self.process.join()
        running.remove(self)


def stop_all():
    for child in list(running):
        child.stop()


def forked(test):
    """Decorator: run the test's body in a process of its own."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        child = Child(Job(test, *args, **kwargs))
        try:
            child.wait()
        finally:
            child.stop()

    return wrapper
