"""Runs one build on one engine, one request at a time."""
