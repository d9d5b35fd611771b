"""`Rows`, the storage behind it, and random draws from it."""
