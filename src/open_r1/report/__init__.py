"""From run folders to one HTML page. Needs no torch."""
