from opreg.testing.suite import TestMatrix  # noqa: F401
