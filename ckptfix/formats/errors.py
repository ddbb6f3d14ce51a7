"""Why a file can't be read. Messages continue a sentence that starts with the file's name."""


class DamagedFileError(Exception):
    """The bytes are not what their writer wrote, so no loader can be trusted with them."""


class UnknownFormatError(Exception):
    """The file may be sound, but uses something that these readers lack. It must never be treated as damaged."""
