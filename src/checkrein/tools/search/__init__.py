"""Finding tools and passages by their words."""
