# A few hundred samples are soon learnt by heart.
weight_decay: 0.2
