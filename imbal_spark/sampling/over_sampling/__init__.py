"""Samplers that add synthetic rows."""
