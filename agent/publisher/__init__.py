"""The training team's side: keys, publishing, and the upkeep of a store."""
