"""Turns a model folder into the contents of a release."""
