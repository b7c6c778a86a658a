"""What a server's errors mean: whether to wait, and what to tell the user."""

from redis import exceptions

from apex.errors import ApexError, NotFoundError, ReplacedError, StoreError

_SCRIPT_ERRORS: dict[str, type[ApexError]] = {"APEX_MISSING": NotFoundError, "APEX_REPLACED": ReplacedError}


def is_moving(error: exceptions.RedisError) -> bool:
    """Whether a slot is elsewhere, or on its way. A script needs all of its keys, so ASK is waited out too."""
    return isinstance(error, exceptions.AskError | exceptions.TryAgainError)


def is_failing_over(error: exceptions.RedisError) -> bool:
    """Whether the server is a replica, or a primary that lacks its replicas. Either is so during a failover."""
    return isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError) or "NOREPLICAS " in str(error)


def is_temporary(error: exceptions.RedisError, *, was_primary: bool) -> bool:
    """A replica that was never seen as a primary is a wrong address, and waiting would not mend that."""
    if is_failing_over(error):
        return was_primary
    if isinstance(error, exceptions.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False  # Both come as a ConnectionError.
    outages = exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ClusterDownError
    return isinstance(error, outages) or is_moving(error) or "BUSY " in str(error)


def explain(error: exceptions.RedisError, address: str) -> ApexError:
    code, _, message = str(error).partition(" ")
    if code in _SCRIPT_ERRORS:
        return _SCRIPT_ERRORS[code](f"{message} ({address})")
    if isinstance(error, exceptions.AuthenticationError):
        cause = (
            "refused the login: put the right password in the URL, as redis://:password@host. "
            "An `apex server` without --password-file lets in only the user who started it"
        )
    elif "CERTIFICATE_VERIFY_FAILED" in str(error) and "mismatch" in str(error):
        cause = f"has a certificate for another name ({error}): use that name, and let a cluster announce it"
    elif "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = f"has a certificate that is not trusted ({error}): name its authority with ?ssl_ca_certs=FILE"
    elif (
        isinstance(error, exceptions.NoPermissionError) or "ACL failure" in str(error) or "The user exec" in str(error)
    ):
        cause = f"does not give this user enough rights ({error}): docs/deployment.md lists them"
    elif isinstance(error, exceptions.OutOfMemoryError):
        cause = "is out of memory: raise its maxmemory, or use a smaller replay capacity"
    elif isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError):
        cause = "is a read-only replica: connect to its primary"
    elif "NOREPLICAS " in str(error):
        cause = "refuses writes because it has too few replicas: start them, or lower its min-replicas-to-write"
    elif "MISCONF" in str(error):
        cause = "refuses writes because it cannot save: check the space and permissions of its folder"
    else:
        cause = f"refused a command: {error}"
    return StoreError(f"Redis at {address} {cause}")
