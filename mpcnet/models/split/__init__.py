"""Jobs with `kind: split`: under `protocol: paillier`, or with `on_shares` under the others."""
