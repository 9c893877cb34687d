"""The built-in backends. A family's kernels register when a call first reaches their backend."""
