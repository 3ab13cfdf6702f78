"""The servers that fieldmodel is compared with, and the code that runs inside them."""
