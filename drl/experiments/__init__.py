"""From what a user asks for to the settings and the folder of one run."""
