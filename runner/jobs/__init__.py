"""Does one rank's part of a job: builds objects from the settings, then trains, evaluates or predicts."""
