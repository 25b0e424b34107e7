"""From users' files to rows of bits. It imports no framework."""
