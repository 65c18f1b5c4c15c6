"""Exit statuses. Where several apply, the highest wins."""

PASSED = 0
FAILED = 1
BAD_INPUT = 2
OUR_FAULT = 3
INTERRUPTED = 130
