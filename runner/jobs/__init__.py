"""What each rank does for one job: turn the settings into objects, then train, score or predict."""
