"""The protocols, behind one interface. `config.protocols` has the table of them."""
