"""Attention for the captured passes of target and drafter."""
