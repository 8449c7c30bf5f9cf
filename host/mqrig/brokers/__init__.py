"""Private brokers, and the network between them and a board."""
