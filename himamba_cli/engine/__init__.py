"""Runs a network on pictures of any size and kind, at any scale, in bounded memory."""

from himamba_cli.engine.engine import Engine

__all__ = ["Engine"]
