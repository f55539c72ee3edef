"""Python stand-ins for the PTX primitives."""
