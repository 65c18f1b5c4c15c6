"""Exact Shapley values for boosted trees: a sum of trees, behind a link such as the sigmoid."""
