"""Runs unconfined, beside the program. Every trapped call and every report that it reads is hostile."""
