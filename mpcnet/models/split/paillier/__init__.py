"""The split network: each party's own layers in the clear, joined by one layer under Paillier.

`docs/split.md` describes the protocol, and what it shows to whom.
"""
