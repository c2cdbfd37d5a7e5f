"""The split network: each party's own layers in the clear, joined by one layer under Paillier.

`docs/design/constructions.md` has the protocol, and `docs/how-to/split-networks.md` what it leaks.
"""
