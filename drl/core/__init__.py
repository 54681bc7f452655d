"""Records, schedules, seeds and graph capture: what every other layer shares."""
