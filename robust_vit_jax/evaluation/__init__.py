"""Natural and robust accuracy, and the report of them."""
