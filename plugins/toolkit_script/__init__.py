"""`toolkit recipe script`: the user's own trainer as a run. Only `report` is public."""
