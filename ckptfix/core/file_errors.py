"""The errors that say why a file can't be read. Each message continues a sentence that starts with the file's name."""


class DamagedFileError(Exception):
    """The bytes are not what their writer wrote, so no loader can be trusted with them."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy  # This says how to get the real file, if this one is only a stand-in for it.


class UnrecognisedFileError(DamagedFileError):
    """The file starts like no known format. That counts as damage only if its name implies a known format."""


class UnknownFormatError(Exception):
    """The file may be sound, but uses a feature that these readers lack. It must never be treated as damaged."""
