"""Who runs what: one package for each back end."""
