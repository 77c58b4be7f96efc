"""From files and Hub datasets to one `Example` type."""
