"""The release number, which parties compare before a run."""

VERSION = "0.2.0"
