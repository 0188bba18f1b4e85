"""What each kind of DVC stage does. A study's own stages/ only call these, so a study holds none of our code."""
