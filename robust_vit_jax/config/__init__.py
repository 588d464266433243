"""Config keys, their parsing, the checks across keys, and the paper's recipes."""
