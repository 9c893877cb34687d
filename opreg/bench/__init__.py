"""The benchmark runner behind `opreg bench`. It verifies each contender, then times it beside a baseline."""
