"""One provider for each kind of hook. It finds the sites, and the names at each."""
