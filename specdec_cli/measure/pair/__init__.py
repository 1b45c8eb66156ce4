"""`specdec pair`: finds candidate drafts, and predicts what each would buy."""
