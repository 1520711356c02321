"""Fitting one model in several processes."""
