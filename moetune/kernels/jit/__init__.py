"""Device code only. Any change in this folder changes the native kernel revision."""
