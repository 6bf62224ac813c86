"""Device code that only training runs."""
