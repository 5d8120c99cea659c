"""The transforms that a user may switch on."""
