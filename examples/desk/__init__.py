"""A support desk for two shops: a chat for customers, and the console for their staff."""
