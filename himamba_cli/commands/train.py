"""`himamba train`."""


def train() -> None:
    raise NotImplementedError
