"""Names a leaker from a suspect's predictions. `run.py` is one probing from top to bottom."""
