"""The guarded agent for Studio, whose server brings its own checkpointer."""

from examples.refunds.after import build
from examples.refunds.model import chat_model

graph = build(chat_model(), None)
