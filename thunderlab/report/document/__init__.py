"""Assembles the report: its tables, verdict and findings."""
