"""Everything that can go wrong and is not a bug. Each message is one line, written for the user."""


class FogorchError(Exception):
    """The base of all expected failures. The command line prints it and exits with 1."""


class InputError(FogorchError):
    """A file, flag or argument is wrong. The command line exits with 2."""


class NotFoundError(FogorchError):
    """There is no such stack, service or node."""


class DeniedError(FogorchError):
    """The credentials do not allow this."""


class RevokedError(DeniedError):
    """The key has been revoked."""

    @classmethod
    def of(cls, role: str, name: str) -> "RevokedError":
        return cls(f"the key of the {role} {name} has been revoked")


class BusyError(FogorchError):
    """The caller has made too many calls, and this one had no effect."""


class UnreachableError(FogorchError):
    """No answer came. The call may or may not have taken effect."""


class ProtocolError(FogorchError):
    """A peer sent something that makes no sense."""


class StoreError(FogorchError):
    """Something could not be read from disk, or made durable."""


class EngineError(FogorchError):
    """The container runtime is away, or could not do what it was asked."""


class SupersededError(FogorchError):
    """Another change to the same stack won over this one."""


class NotRunningError(FogorchError):
    """A stack did not reach the state that was waited for."""
