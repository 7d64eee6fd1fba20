# The loss of experiment=atoms. Absolute errors keep a few frames with huge forces from ruling the fit.
loss_func: smooth_mae
start_pref_e: 0.3
limit_pref_e: 3.0
start_pref_f: 1.0
limit_pref_f: 1.0
# Virials, atomic energies and Hessians count if the data has them. The Kalman filter cannot measure them.
optional_terms: [v, ae, h]
start_pref_v: "${by_optimizer:{default: 0.2, LKF: 0.0}}"
limit_pref_v: "${by_optimizer:{default: 0.2, LKF: 0.0}}"
start_pref_ae: "${by_optimizer:{default: 0.1, LKF: 0.0}}"
limit_pref_ae: "${by_optimizer:{default: 0.1, LKF: 0.0}}"
start_pref_h: "${by_optimizer:{default: 0.2, LKF: 0.0}}"
limit_pref_h: "${by_optimizer:{default: 0.2, LKF: 0.0}}"
