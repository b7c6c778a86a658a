"""The loops of a run: actor, writer, learner, monitor and evaluator."""
