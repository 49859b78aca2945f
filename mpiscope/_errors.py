"""What mpiscope raises and warns."""


class Error(Exception):
    """Bad input or a failed launch. The message names the cause and the fix."""


class IncompleteWarning(UserWarning):
    """An answer lacks something: records were lost, a limit was passed or a rank was silent."""
