"""Plots, the report, and tables for papers."""
