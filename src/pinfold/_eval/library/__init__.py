"""The builtins and the standard library as the source sees them, with a stand-in for each name that needs a guard."""
