"""The only code that turns a config into objects. Each mode of the program has one module."""
