"""What callers say was right, and how each version did by it. docs/feedback.md is its manual."""
