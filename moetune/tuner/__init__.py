"""Search, isolated measurement and promotion of configs."""
