"""What differs between models: the family table, loading, image sizes and prompt encoding."""
