"""One module for each peer, importable only in the environment that its requirements describe."""
