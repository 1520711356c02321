"""Steer a cart over ground that pushes it, with the GP's mean as the model of that push. It needs CasADi alone."""

import sys
from pathlib import Path

import casadi
import numpy as np

STEPS, STEP, START, GOAL, LIMIT = 30, 0.2, 1.0, 4.0, 2.0

folder = Path(sys.argv[1])
push = casadi.GraphBuilder(str(folder / "mean.onnx")).create("push", {"symbolic": True})

x, expected_mean, _ = np.loadtxt(folder / "expected.txt", unpack=True)
error = np.abs([float(push(point)) for point in x] - expected_mean).max()
print(f"CasADi {casadi.__version__}, mean.onnx: the largest error at {len(x)} points is {error:.1e}")
if not error < 1e-10:
    sys.exit("That is more than 1e-10.")

# Reach the goal with the least effort. IPOPT takes the first and second derivatives of the mean.
problem = casadi.Opti()
position, control = problem.variable(STEPS + 1), problem.variable(STEPS)
for k in range(STEPS):
    problem.subject_to(position[k + 1] == position[k] + STEP * (control[k] + push(position[k])))
problem.subject_to([position[0] == START, position[-1] == GOAL, problem.bounded(-LIMIT, control, LIMIT)])
problem.minimize(casadi.sumsqr(control))
problem.set_initial(position, np.linspace(START, GOAL, STEPS + 1))
problem.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes"})

reached = START
for effort in problem.solve().value(control):
    reached += STEP * (effort + float(push(reached)))
print(f"The controls take the cart from {START} to {reached:.4f}, and the goal is {GOAL}.")
if not abs(reached - GOAL) < 1e-4:
    sys.exit("That misses the goal.")
