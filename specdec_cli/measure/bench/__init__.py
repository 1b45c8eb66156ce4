"""`specdec bench`: arms, the race between them, its statistics and its report."""
