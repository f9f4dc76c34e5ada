"""Importing this module installs the patch, with its settings taken from the environment."""

from .adapters.install import install

install()
