"""What particular architectures need."""
