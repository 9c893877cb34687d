"""The ops that stand in for torch's own while a model's decode step is run or captured."""

from contextlib import AbstractContextManager, nullcontext


def decode_ops() -> AbstractContextManager[object]:
    return nullcontext()
