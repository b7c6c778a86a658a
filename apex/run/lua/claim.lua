#!lua flags=allow-oom
-- Take a role's lease if nobody holds it. Generations rise with the clock, so they also rise across a
-- server that lost its data.
--
-- ARGV[4]  a random token, by which a resend is recognised
-- ARGV[5]  the claimant, as it is named to people
-- Returns the lease, which is the claimant's if it has the token.

-- A lease that ends further ahead than one lasts was renewed by another clock, before a failover.
if lease.token ~= ARGV[4] and (lease.expires <= now or lease.expires > now + lease_ms + 1000) then
  lease = {
    generation = math.max(lease.generation + 1, now),
    starts = lease.starts + 1,
    sequence = 0,
    token = ARGV[4],
    holder = ARGV[5],
  }
  save_lease(now + lease_ms)
  redis.call('HDEL', HEARTBEATS, role)
end
return cjson.encode(lease)
