"""Upscale pictures and video with Hi-Mamba and VSRM."""

from typing import TYPE_CHECKING, Any

from himamba_cli.errors import HimambaError

if TYPE_CHECKING:
    from himamba_cli.upscaler import Upscaler

__all__ = ["HimambaError", "Upscaler"]


def __getattr__(name: str) -> Any:
    """`Upscaler` is imported when it is asked for, so that `himamba --help` does not wait for torch."""
    if name != "Upscaler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from himamba_cli.upscaler import Upscaler

    return Upscaler
