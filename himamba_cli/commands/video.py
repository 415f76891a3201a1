"""`himamba video`."""


def video() -> None:
    raise NotImplementedError
