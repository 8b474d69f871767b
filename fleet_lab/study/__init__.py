"""`fedling-lab study`: whether federating pays, on a user's own data and model."""
