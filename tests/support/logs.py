"""vLLM's logger does not reach pytest's handler."""

import contextlib
import logging.handlers


@contextlib.contextmanager
def logged(containing):
    """A list that holds the matching lines once the block ends."""
    import vllm.logger  # noqa: F401 - importing it replaces the handlers

    handler, lines = logging.handlers.BufferingHandler(1 << 20), []
    logging.getLogger("vllm").addHandler(handler)
    yield lines
    logging.getLogger("vllm").removeHandler(handler)
    lines += [line for record in handler.buffer if containing in (line := record.getMessage())]
