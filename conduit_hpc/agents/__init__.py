"""Agents that read top to bottom and use public names only. Copy one to start your own."""
