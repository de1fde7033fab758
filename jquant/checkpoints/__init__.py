"""Finds a checkpoint's files and reads its tensors one at a time, without PyTorch."""
