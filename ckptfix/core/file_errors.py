"""Why a file can't be read. Messages continue a sentence that starts with the file's name."""


class DamagedFileError(Exception):
    """The bytes are not what their writer wrote, so no loader can be trusted with them."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy  # How to get the real file, where this one only stands for it.


class UnrecognisedFileError(DamagedFileError):
    """It starts like no format that these readers know. That is damage only if its name promises one of them."""


class UnknownFormatError(Exception):
    """The file may be sound, but uses something that these readers lack. It must never be treated as damaged."""
