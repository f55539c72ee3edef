"""Plain NumPy statements of what is right: an oracle, the contract's checks, and data sets."""
