"""Fuses connected row-wise nodes into row programs."""
