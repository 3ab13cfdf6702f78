"""The paired test, as `status` imports it."""

from agent.feedback.paired import lead_in

__all__ = ["lead_in"]
