"""Measures a model's natural and robust accuracy, and reports them."""
