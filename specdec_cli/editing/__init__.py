"""`specdec edit`: asking for a changed file, and putting it back in the form that it came in."""
