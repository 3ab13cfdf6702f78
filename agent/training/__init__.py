"""Publishing from a training script. docs/publishing.md is its manual.

Nothing here imports TensorFlow or Keras until it is given one of their models.
"""

from agent.publisher.workflow import PublishRefused, PublishResult
from agent.training._callback import PublishCallback
from agent.training._publish import publish

__all__ = ["PublishCallback", "PublishRefused", "PublishResult", "publish"]
