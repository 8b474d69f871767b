"""Turns a traced step into one that clips each sample's gradient."""
