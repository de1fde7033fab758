"""The public operations: each checks its operands, picks a kernel, and composes with JAX's transformations."""
