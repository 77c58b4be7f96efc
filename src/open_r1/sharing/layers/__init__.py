"""The kinds of decoder layer, and how each shares a prompt. `interface.py` says what a kind provides."""
