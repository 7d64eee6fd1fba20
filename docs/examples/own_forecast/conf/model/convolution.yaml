_target_: torch.nn.Conv2d
in_channels: null
out_channels: null
kernel_size: 5
padding: 2
padding_mode: circular
