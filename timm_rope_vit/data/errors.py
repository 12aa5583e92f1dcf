"""Why an image cannot be used."""

CAMERA_RAW = "a camera's raw file, of which only a small preview can be read. Develop it into a TIFF or JPEG file."


class UnreadableImageError(ValueError):
    """One image is damaged or past a limit; the others may be used."""

    def __init__(self, file: object, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.file, self.reason = file, reason


class RefusedImageError(UnreadableImageError):
    """A sound file of a kind that we would misread. A data set or a score is not made without it."""
