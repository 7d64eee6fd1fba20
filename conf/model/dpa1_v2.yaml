defaults:
  - /options/runner.domains.atomistic.Dpa1@_here_
  - _self_

# DeePMD's se_atten_v2: the variant whose energy is continuous, as molecular dynamics needs.
tebd_input_mode: strip
smooth_type_embedding: true
set_davg_zero: false
