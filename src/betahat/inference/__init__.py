"""Tests, intervals and means, as functions of a fit."""
