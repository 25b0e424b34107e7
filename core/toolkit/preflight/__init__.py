"""Everything before launch: the machine, the checks and the plan."""
