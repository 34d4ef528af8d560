"""The adapter: the only code that knows vLLM's engine."""
