_target_: message_passing.MessagePassing
num_types: null
rcut: 4.5
