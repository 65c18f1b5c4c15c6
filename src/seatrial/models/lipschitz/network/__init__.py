"""Feedforward networks in memory: their layers and activations, and the ways in from other libraries."""
