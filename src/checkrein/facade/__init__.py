"""What stands behind the methods of `Agent`: it holds the thread, and drives the graph."""
