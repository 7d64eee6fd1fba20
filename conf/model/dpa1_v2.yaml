# DeePMD-kit's se_atten_v2: the variant of DPA-1 whose energy is continuous, as molecular dynamics needs.
# Most experiments bring their own sizes, from conf/sizes/.
defaults:
  - /options/runner.domains.atomistic.Dpa1@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Dpa1

# Common keys, at their defaults:
rcut: 6.0  # Cut-off radius, in angstrom.
sel: auto  # Maximum number of neighbours. auto measures it on the data.
neuron: [10, 20, 40]  # Layer widths of the embedding net.
axis_neuron: 4  # Number of embedding columns in the descriptor's second factor.
attn_layer: 2  # Number of attention layers.
attn: 128  # Width of the queries, keys and values.
fitting:
  neuron: [120, 120, 120]  # Layer widths of the fitting net.

# Keys that this preset changes:
tebd_input_mode: strip  # The type embedding goes through a second net, which modulates the embedding net.
smooth_type_embedding: true  # Attention and type terms fade out at the cut-off.
set_davg_zero: false  # The environment matrix is centred on its mean.
