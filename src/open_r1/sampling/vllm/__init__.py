"""Sampling with vLLM, in our own processes or on a server."""
