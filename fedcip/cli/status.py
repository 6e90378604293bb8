"""Exit statuses. Success, and evidence found, is 0."""

NO_EVIDENCE = 1
BAD_INPUT = 2
FAULT = 3
INTERRUPTED = 130
OUTPUT_CLOSED = 141
