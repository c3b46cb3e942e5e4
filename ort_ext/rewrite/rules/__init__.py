"""The rules, one family a module. passes.py puts them in order."""
