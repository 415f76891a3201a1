"""`himamba upscale`."""


def upscale() -> None:
    raise NotImplementedError
