"""Turns Python arithmetic into machine code that XLA can call. Knows nothing of any one kernel."""
