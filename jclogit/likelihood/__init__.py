"""A tile's derivatives, and the objectives that sum them."""
