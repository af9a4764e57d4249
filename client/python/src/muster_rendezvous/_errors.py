class MusterError(RuntimeError):
    """A bad setting, a refusal or an unreachable server. The message says what to do."""


class UnreachableError(MusterError):
    """No answer came, so asking again may help."""


class RefusedError(MusterError):
    """The job API answered with an error."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
