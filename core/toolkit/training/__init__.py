"""The worker side. Only the `torch` subpackage imports a framework."""
