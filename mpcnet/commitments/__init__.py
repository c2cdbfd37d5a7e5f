"""Commitments to inputs and results, their proofs, and receipts."""
