"""A federation on separate hosts: credentials, each host's launcher, and the owner's tools."""
