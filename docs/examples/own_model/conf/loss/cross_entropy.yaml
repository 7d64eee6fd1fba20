_target_: torch.nn.CrossEntropyLoss
reduction: none
