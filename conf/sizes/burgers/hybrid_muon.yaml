# A longer momentum for optimizer=hybrid_muon with experiment=burgers. It lowers the error of a roll-out.
momentum: 0.98
