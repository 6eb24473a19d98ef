"""A plain LangChain agent that refunds orders, before and after it gets a guard."""
