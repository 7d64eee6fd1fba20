# The loss of experiment=atoms. Absolute errors keep a few frames with huge forces from ruling the fit.
loss_func: smooth_mae
start_pref_e: 1.0
limit_pref_e: 5.0
start_pref_f: 1.0
limit_pref_f: 1.0
start_pref_v: 0.2
limit_pref_v: 0.2
optional_terms: [v, ae, h]
