import os
import tempfile

from apex.run.weights import SharedWeights
from tests.support.runs import claim, create_run


def test_neighbours_share_a_download_until_one_needs_newer_weights(store, name, monkeypatch):
    lease, downloads = claim(create_run(store, name), "learner"), []
    run, download = lease.run, lease.run.weights
    monkeypatch.setattr(run, "weights", lambda: downloads.append(None) or download())
    with tempfile.TemporaryFile() as file:
        first, second = SharedWeights(run, file.fileno()), SharedWeights(run, file.fileno())
        lease.publish({"sampled": 0}, weights=b"the old ones", weights_steps=1)
        old = first.fetch(1)
        lease.publish({"sampled": 0}, weights=b"new", weights_steps=2)
        assert (second.fetch(1), len(downloads)) == (old, 1)
        new = second.fetch(old.version + 1)
        assert new == first.fetch(old.version + 1) and (new.learner_steps, new.data) == (2, b"new")
        assert len(downloads) == 2
        os.pwrite(file.fileno(), b"another run", 0)
        assert (first.fetch(1).data, len(downloads)) == (b"new", 3)
