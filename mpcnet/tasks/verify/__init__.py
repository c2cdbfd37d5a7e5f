"""`mpcnet verify`: checking a receipt, and files against it."""
