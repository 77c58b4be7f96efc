"""Errors, processes, flags, files and temporary patches. Nothing here imports torch."""
