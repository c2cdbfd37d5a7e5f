"""`mpcnet check`: all that a party can try before a run."""
