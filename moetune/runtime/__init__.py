"""The public ops, and how they find their configs."""
