"""The LangChain chat model that the environment selects."""

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel

from checkrein.models import default_model
from checkrein.models.local import LocalModel


def chat_model() -> BaseChatModel:
    kind, _, name = (chosen := default_model()).partition(":")
    if kind != "local":
        return init_chat_model(chosen)
    return LocalModel(name) if name else LocalModel()
