"""What the provers share when they cannot go on."""


class Unfollowable(Exception):
    """The code does something that an analysis cannot follow, so nothing is known about it."""
