"""Which jobs a study needs next, and the processes that run them."""
