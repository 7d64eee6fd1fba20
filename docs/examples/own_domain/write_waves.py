"""Solves u_t + u_x = 0.005 u_xx on a ring, exactly, and writes (trajectories, times, points) to waves.npy."""

import numpy as np

generator, k = np.random.default_rng(0), 2j * np.pi * np.arange(17)
start = (generator.normal(size=(96, 1, 17, 2)) @ [1, 1j]) * (np.arange(17) < 6)
decay = np.exp(0.02 * np.arange(9)[:, None] * (0.005 * k**2 - k))
np.save("waves.npy", 300 + 100 * np.fft.irfft(start * decay))
