"""The `fieldmodel` command."""
