"""Helpers that the tests share. None of them imports Pinfold: they see it from outside, as a user does."""
