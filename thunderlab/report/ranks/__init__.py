"""Collectives in a report, and several ranks side by side."""
