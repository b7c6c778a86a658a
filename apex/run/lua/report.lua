#!lua flags=allow-oom
-- Renew a lease, count environment steps and append events. A resend counts and appends nothing.
--
-- KEYS[5]     the events' stream
-- ARGV[4]     the caller's generation
-- ARGV[5]     the number of this report among the caller's
-- ARGV[6]     the caller's heartbeat for `apex status`, as JSON, or '' to leave it
-- ARGV[7]     environment steps taken since its last report
-- ARGV[8]     the stream's name, which is also the field that counts its events
-- ARGV[9]     the most events that the stream keeps
-- ARGV[10...] the events, as JSON

local refusal = replaced(ARGV[4])
if refusal then return refusal end

if tonumber(ARGV[5]) > lease.sequence then
  lease.sequence = tonumber(ARGV[5])
  if ARGV[6] ~= '' then redis.call('HSET', HEARTBEATS, role, ARGV[6]) end
  local env_steps = redis.call('HINCRBY', STATE, 'env_steps', ARGV[7])
  local learner_steps = redis.call('HGET', STATE, 'learner_steps')
  local seconds = redis.call('HGET', STATE, 'time') or ''
  local last = #ARGV > 9 and redis.call('HINCRBY', STATE, ARGV[8], #ARGV - 9)
  for i = 10, #ARGV do
    redis.call('XADD', KEYS[5], 'MAXLEN', '~', ARGV[9], '*', 'number', last - (#ARGV - i),
      'time', seconds, 'env_steps', env_steps, 'learner_steps', learner_steps, 'data', ARGV[i])
  end
end
save_lease(now + lease_ms)
