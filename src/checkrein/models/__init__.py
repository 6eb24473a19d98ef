"""Choosing a model, asking it, and reading its replies."""

# A request goes through `step` (budget and journal), `fallbacks` (retries) and `client` (one
# attempt). `profiles` declares what differs between providers, `providers` drives their clients,
# and `reading` reads the reply.

import os

from checkrein.models.absence import NO_KEY

__all__ = ["default_model"]


def default_model() -> str:
    """Return the name of the model that the environment selects.

    That is `CHECKREIN_MODEL` if it is set. Otherwise, if `OPENAI_API_KEY`, `OPENAI_BASE_URL` or
    `OPENAI_API_BASE` is set, it is `"openai:"` with `OPENAI_MODEL`. That defaults to
    `gpt-6-luna`, or to `gpt-5.4-mini` on a server other than OpenAI's. Otherwise it is `"local"`.
    """
    if named := os.getenv("CHECKREIN_MODEL"):
        return named
    url = os.getenv("OPENAI_BASE_URL") or os.getenv("OPENAI_API_BASE")
    if not url and os.getenv("OPENAI_API_KEY", "") in ("", NO_KEY):
        return "local"
    # Newer models call tools only through the Responses API, which another server may lack.
    usual = "gpt-5.4-mini" if url and "//api.openai.com" not in url else "gpt-6-luna"
    return f"openai:{os.getenv('OPENAI_MODEL') or usual}"
