"""The remote side: where releases are kept, how they are signed, and how they travel."""
