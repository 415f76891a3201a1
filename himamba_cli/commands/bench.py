"""`himamba bench`."""


def bench() -> None:
    raise NotImplementedError
