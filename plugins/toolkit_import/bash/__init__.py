"""Works out which commands a bash script would start. Nothing here starts a process."""
