"""`apex status`: a run's state, from its server or from its folder's snapshot."""

from contextlib import closing

from apex.run.connecting import RunAddress, readable
from apex.run.state import read_manifest
from apex.run.status import Status, read_status, status_without_run


def look_up_status(address: RunAddress) -> Status:
    with readable(address) as reachable, closing(reachable.connect()) as store:
        if address.folder is None and read_manifest(store, address.name) is None:
            return status_without_run(store, address.name)
        return read_status(reachable.open(store))
