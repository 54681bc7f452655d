"""Many runs: seeds, variations and searches, on this machine or a Ray cluster."""
