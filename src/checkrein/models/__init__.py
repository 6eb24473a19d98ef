"""Choosing a model, asking it, and reading its replies."""

import os

from checkrein.models.absence import NO_KEY

__all__ = ["default_model"]


def default_model() -> str:
    """The model that the environment configures, and the embedded one if it configures none."""
    if named := os.getenv("CHECKREIN_MODEL"):
        return named
    url = os.getenv("OPENAI_BASE_URL") or os.getenv("OPENAI_API_BASE")
    if not url and os.getenv("OPENAI_API_KEY", "") in ("", NO_KEY):
        return "local"
    # Newer models call tools only through the Responses API, which another server may lack.
    usual = "gpt-5.4-mini" if url and "//api.openai.com" not in url else "gpt-6-luna"
    return f"openai:{os.getenv('OPENAI_MODEL') or usual}"
