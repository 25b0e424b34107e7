"""Before launch: derived settings, checks, the plan's rows and the memory estimate."""
