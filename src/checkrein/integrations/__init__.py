"""Ways into other people's graphs. Nothing else in the package imports these."""
