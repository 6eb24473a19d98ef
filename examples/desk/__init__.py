"""A support desk for two shops: a chat for customers, and an inbox for supervisors."""
