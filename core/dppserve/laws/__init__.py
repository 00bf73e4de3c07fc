"""A question about some items, and the route that answers it."""
