"""The Ray back end: checks, and the independent runs inside them, as tasks of a cluster."""
