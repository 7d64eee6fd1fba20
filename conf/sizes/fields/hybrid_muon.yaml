# Strong weight decay for optimizer=hybrid_muon with experiment=fields.
# A model quickly overfits a few hundred samples.
weight_decay: 0.2
