"""From runs to results: reports that compare them, and sweeps that make enough of them."""
