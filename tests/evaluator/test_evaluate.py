import threading

from apex.agents.devices import keeping_torch
from apex.agents.networks.weights import export_weights
from apex.core.arrays import encode
from apex.evaluator.evaluate import EvalOptions, Evaluator, follow_weights
from apex.run.connecting import RunAddress
from tests.support.runs import claim, create_run


def test_following_scores_new_weights_at_each_multiple_on_the_same_episodes(url, store, name):
    run = create_run(store, name)
    learner, actor = claim(run, "learner"), claim(run, "actor0")
    options = EvalOptions(episodes=2)
    weights = encode(export_weights(Evaluator(run.manifest, options).policy._network))
    stop, rows = threading.Event(), []

    def train(env_steps, updates):
        actor.report({}, env_steps=env_steps)
        learner.publish({"revision": run.manifest.revision}, weights=weights, weights_steps=updates)

    def report(row):
        rows.append(row)
        if len(rows) == 1:
            train(60, updates=9)  # From 150 steps to 210, which passes 200.
        else:
            stop.set()

    train(150, updates=7)
    deadline = threading.Timer(20, stop.set)
    deadline.start()
    with keeping_torch():
        follow_weights(RunAddress(url, name), options, stop, report, every=100)
    deadline.cancel()
    assert [(row["env_steps"], row["learner_steps"], row["episodes"]) for row in rows] == [(150, 7, 2), (210, 9, 2)]
    assert rows[0]["mean_return"] == rows[1]["mean_return"] > 0
    assert sorted(event.data["env_steps"] for event in run.latest_events("evaluations", 5)) == [150, 210]
