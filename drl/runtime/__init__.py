"""How work is run: capture, worker processes, global generators and hardware."""
