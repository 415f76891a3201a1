"""Torch's own ways of lowering precision, which would reach the engine from outside."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def without_autocast(device: torch.device) -> torch.autocast:
    """A caller's autocast is meant for its own models; backends choose their precision themselves."""
    return torch.autocast(device.type, enabled=False)


class _ExactConvolutions:
    """cuDNN rounds float32 to 11 bits unless told not to. All threads share its switch, so the last out resets it."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, ""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        switch = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with self._lock:
            if not self._users:
                self._before, switch.fp32_precision = switch.fp32_precision, "ieee"
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    switch.fp32_precision = self._before


exact_convolutions = _ExactConvolutions()
