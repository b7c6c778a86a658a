"""From environment steps to replay items."""
