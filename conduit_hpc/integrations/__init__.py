"""Adapters to other libraries. They hold no buffer logic of their own."""
