"""The one training loop. It knows domains, models and optimizers only through the contracts."""
