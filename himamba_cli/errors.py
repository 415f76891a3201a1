"""The errors that users see."""


class HimambaError(Exception):
    """Something the user can put right. The message is one line that names the file and the cause."""


class UsageError(HimambaError):
    """Options that make no sense, whatever the files hold."""
