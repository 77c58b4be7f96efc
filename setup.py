"""For tools that still look for setup.py. The project is described in pyproject.toml."""

from setuptools import setup

setup()
