-- Shared by the scripts that a run's roles call.
--
-- KEYS     the run's keys, as named below; a script that appends events gets their stream after them
-- ARGV[1]  the run's uid
-- ARGV[2]  the role's name, such as 'learner' or 'actor 3'
-- ARGV[3]  how long a lease lasts, in milliseconds

local STATE, LEASES, HEARTBEATS, WEIGHTS = unpack(KEYS)
local role, lease_ms = ARGV[2], tonumber(ARGV[3])

if redis.call('HGET', STATE, 'uid') ~= ARGV[1] then
  return redis.error_reply('APEX_MISSING the run is gone: it was deleted, or the server restarted without it')
end

-- Only the server's clock is ever read, so hosts need not agree on the time.
local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)

local lease = cjson.decode(redis.call('HGET', LEASES, role) or '{"generation":0,"expires":0,"starts":0}')

local function save_lease(expires)
  lease.expires = expires
  redis.call('HSET', LEASES, role, cjson.encode(lease))
end

-- The error for a caller that has been replaced, or nil. A lease that merely lapsed is still the caller's,
-- and so is one that a server restored from an older snapshot has forgotten.
local function replaced(generation)
  generation = tonumber(generation)
  if lease.generation > generation then
    return redis.error_reply('APEX_REPLACED ' .. (lease.holder or 'another process') .. ' has taken over as ' .. role)
  elseif lease.generation < generation then
    lease.generation, lease.sequence = generation, 0
  end
end
