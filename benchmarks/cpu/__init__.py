"""Times every task on the CPU beside the fastest peers."""
