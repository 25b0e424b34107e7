"""From users' files to supervised tokens. It imports no framework."""
