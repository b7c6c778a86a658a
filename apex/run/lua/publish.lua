#!lua flags=allow-oom
-- Renew the learner's lease, and set fields of the run's state and perhaps the weights, all at one instant.
--
-- ARGV[4]     the learner's generation
-- ARGV[5]     the weights, or '' to leave them
-- ARGV[6]     the learner step that they are from
-- ARGV[7...]  fields and values of the state

local refusal = replaced(ARGV[4])
if refusal then return refusal end

if ARGV[5] ~= '' then
  -- Like generations, versions rise with the clock, so that none ever names two sets of weights.
  local version = math.max(tonumber(redis.call('HGET', STATE, 'weights_version')) + 1, now)
  redis.call('HSET', WEIGHTS, 'version', version, 'learner_steps', ARGV[6], 'tensors', ARGV[5])
  redis.call('HSET', STATE, 'weights_version', version)
end
redis.call('HSET', STATE, unpack(ARGV, 7))
save_lease(now + lease_ms)
