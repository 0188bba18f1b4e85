"""What the plan settles and every later stage reads: specs, their keys, and the files that hold them."""
