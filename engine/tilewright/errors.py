"""The errors that a user can mend. Any other exception is a bug in Tilewright."""


class UserError(Exception):
    """Bad input. The message names the thing, the cause and the way out."""


class UnsupportedModel(UserError):
    """A valid model that Tilewright cannot compile. The message lists every cause."""


class IllegalStep(UserError):
    """A schedule step that would change the result, or that does not apply to the loop state."""


class IndexOutOfRange(UserError):
    """An index that came from a model's data lies outside the tensor that it addresses."""
