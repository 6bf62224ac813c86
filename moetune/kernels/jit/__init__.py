"""Device code only. A change here gives a new revision to each kernel that reaches it."""
