"""Mistakes that a user can mend. Each message is one line with the cause and, where there is one, the mend."""


class VGGError(ValueError):
    """A wrong call, name, model or input. The command prints it without a traceback."""


class PictureError(VGGError):
    """One picture cannot be used. The message gives the cause; whoever reports it adds the picture's name."""
