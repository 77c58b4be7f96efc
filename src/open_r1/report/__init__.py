"""`open-r1 report`: from run folders to one HTML page. Needs no torch."""
