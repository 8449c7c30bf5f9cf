"""Many devices, one backend: a simulated fleet, a durable consumer, and what limits them."""
