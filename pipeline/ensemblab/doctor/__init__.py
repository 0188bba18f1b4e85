"""`ensemblab doctor`: check and time training on this machine."""
