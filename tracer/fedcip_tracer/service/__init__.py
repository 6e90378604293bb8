"""The tracer as an HTTP service. `desk.py` does the work, and `gate.py` decides who may ask for it."""
