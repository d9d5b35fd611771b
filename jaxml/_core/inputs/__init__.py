"""From what the user gave to blocks of checked rows."""
