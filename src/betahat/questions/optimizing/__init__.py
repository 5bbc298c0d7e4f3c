"""The best allocation or setting that a fit supports."""
