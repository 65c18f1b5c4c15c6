"""The bound for any graph, with convolutions taken by frequency. The proofs are in docs/lipschitz-proofs.md."""
