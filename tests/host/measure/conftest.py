"""Fixtures for the tests of `mqrig measure`."""

from support.commands import mqrig  # noqa: F401
