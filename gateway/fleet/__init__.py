"""Replicas on other machines: a front's gateway reaches each node's ledger through a session over keyed TCP."""
