"""Adaptive speculative decoding for vLLM."""
