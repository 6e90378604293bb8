"""The tracer as an HTTP service. `cases.py` does the work, and `middleware.py` decides who may ask for it."""
