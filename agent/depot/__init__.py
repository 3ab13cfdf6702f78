"""The device's disk: what it remembers, and the files that it keeps."""
