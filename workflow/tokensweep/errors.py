"""The errors that users see as one message, without a traceback."""


class InputError(Exception):
    """Bad input. The message names the file, the key, what was found and what to do."""


class KeyProblem(Exception):
    """Bad input at a key of a document, found by code that does not know the file. The caller adds that."""

    def __init__(self, location: tuple[str | int, ...], message: str) -> None:
        super().__init__(location, message)
        self.location = location
        self.message = message


class Fault(Exception):
    """Something went wrong with good input. `reason` is a stable code for tables and scripts."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
