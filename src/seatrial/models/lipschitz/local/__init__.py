"""Bounds on a ball around one row. The search only proposes multipliers; every figure comes from the verifier."""
