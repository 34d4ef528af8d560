"""The core: policies, sources of drafts, kernels and the captured step. It knows no engine."""
