"""What is provably true of each value: its type, sizes, contents, and which values it equals.

Only the graph's inputs are taken at their word. Recorded shapes of other values may be stale.
"""
