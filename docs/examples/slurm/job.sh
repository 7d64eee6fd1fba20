#!/bin/bash
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
srun --kill-on-bad-exit python -m runner training.requeue=true "$@"
