"""What a board tells of its power and its health."""
