"""What each rank does for one job: it turns the settings into objects, then trains, evaluates or predicts."""
