"""Single photos of cluttered scenes with people, animals and thin structures, to train the detail decoder."""
