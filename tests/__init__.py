import os

# Recent runtimes upload usage data from a thread of their own. Tests stay off the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
