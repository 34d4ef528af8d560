"""Sources of drafts, each behind `base.DraftSource`."""
