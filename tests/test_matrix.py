from opreg.testing.plugin import test_matrix  # noqa: F401
