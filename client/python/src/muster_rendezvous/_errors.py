class MusterError(RuntimeError):
    """A bad setting, a refusal or an unreachable server. The message says what to do."""


class NoJobError(MusterError):
    """There is no job to be had in place of a stock store, and no fault of the server's."""


class UnreachableError(MusterError):
    """No answer came, so asking again may help."""
