"""Running units of work: their cache keys, the processes or cluster that do them, and the state of one run."""
