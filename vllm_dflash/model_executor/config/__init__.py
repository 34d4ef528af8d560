"""From the user's `speculative_config` to a finished `VllmConfig`."""
