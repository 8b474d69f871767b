"""The live dashboard, its metrics, and the same page as a report."""
