"""Differential privacy: its accounts, its noise, and the private step."""
