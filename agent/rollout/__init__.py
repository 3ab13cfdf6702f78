"""Takes a release from files to a proved worker, and watches its probation."""
