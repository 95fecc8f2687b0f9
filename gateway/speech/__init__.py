"""Transcriptions and translations over HTTP."""
