"""What opreg raises and warns."""

from collections.abc import Iterable
from difflib import get_close_matches


class UnsupportedError(RuntimeError):
    """A backend that was strictly asked for cannot run the call."""


class FallbackWarning(UserWarning):
    """A backend that was asked for, or that should work on this machine, did not run."""


class BrokenBackendError(Exception):
    """A kernel could not be built or loaded. Nothing was launched, so the next backend may still run."""


def unknown(kind: str, name: str, known: Iterable[str], where: str = "") -> ValueError:
    """The error for a misspelt name, with the close matches."""
    known = sorted(known)
    close = get_close_matches(name, known)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    return ValueError(f"unknown {kind} {name!r}{where and f' in {where}'}.{hint} Known: {', '.join(known)}.")
