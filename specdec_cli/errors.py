"""Failures that the user can act on. A message names the cause and the remedy."""


class SpecdecError(Exception):
    exit_status = 1


class UsageError(SpecdecError):
    """The command line, a profile or the prompt asks for something that makes no sense."""

    exit_status = 2


class PromptTooLong(SpecdecError):
    """The prompt leaves the context no room for an answer."""


class InvalidAnswer(SpecdecError):
    """The answer is complete, and breaks a rule of its schema that could not be enforced while decoding."""
