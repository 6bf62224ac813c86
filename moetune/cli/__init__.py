"""The `moetune` command. Each module here adds its commands to `app`, importing lazily."""

from moetune.cli.app import main

__all__ = ["main"]
