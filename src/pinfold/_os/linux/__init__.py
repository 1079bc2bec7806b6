"""Thin Linux bindings. They know the kernel, and nothing about policies."""
