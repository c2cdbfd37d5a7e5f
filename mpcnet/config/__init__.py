"""The schemas of the job file and the party file."""
