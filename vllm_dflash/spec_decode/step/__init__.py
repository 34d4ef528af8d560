"""The captured step: draft, forward, sample, commit."""
